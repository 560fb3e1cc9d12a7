"""How close `capacity` comes to the known capacity of a simulated noisy queue, over 100 seeds.

The known value is where the objective is crossed in measurements of 60,000 requests without drift.
"""

import statistics
import sys

from tests.support.simulated_queue import Queue, probes_for, search

SLOTS, SLO, NOISE, DRIFT, SEEDS, LONG_RUN = 24, "ttft.p99<=400ms", 0.25, 0.02, 100, 60_000


def known_capacity(load):
    _, probes = probes_for(slo=SLO, search=load, num_prompts=LONG_RUN)
    queue, low, high = Queue(SLOTS, noise=NOISE), 16, 144
    while high - low > (1 if load == "concurrency" else 0.25):
        middle = (low + high) // 2 if load == "concurrency" else (low + high) / 2
        spec = probes.at_concurrency(middle) if load == "concurrency" else probes.at_rate(middle, 0)
        low, high = (middle, high) if queue.measure(spec).slo.met else (low, middle)
    return low


def main():
    print(f"simulated: {SLOTS} slots, {NOISE:.0%} noise a request, {DRIFT:.0%} drift a probe, {SLO}")
    shortfall = False
    for load in ("concurrency", "rate"):
        known, answers, probes = known_capacity(load), [], []
        for seed in range(SEEDS):
            queue = Queue(SLOTS, noise=NOISE, drift=DRIFT, seed=seed)
            answers.append(getattr(search(queue.measure, slo=SLO, search=load, seed=seed), load) or 0)
            probes.append(len(queue.specs))
        close = sum(abs(answer - known) <= 0.1 * known for answer in answers)
        shortfall |= close < 95
        print(
            f"{load}: known {known:g}; {close} of {SEEDS} within 10% (target 95); answers {min(answers):g} to "
            f"{max(answers):g}, median {statistics.median(answers):g}; "
            f"probes: median {statistics.median(probes):g}, most {max(probes)}"
        )
    return int(shortfall)


if __name__ == "__main__":
    sys.exit(main())
