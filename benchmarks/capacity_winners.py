"""How often `capacity --vary` names a winner among three settings of a simulated queue, equal or not.

A search's process is faster or slower as a whole, its probes drift, and now and then one is four times slower.
"""

import sys

import numpy as np

from profile_generation.analysis.ranking import merged, ranked
from profile_generation.sweep.capacity import find_answer
from tests.support.simulated_queue import Queue, probes_for

SLOTS, SLO, NOISE, DRIFT, PROCESS, HICCUPS = 24, "ttft.p95<=400ms", 0.25, 0.02, 0.05, 0.02
SEARCHES, DRAWS = 90, 2000


class Unsteady(Queue):
    def measure(self, spec):
        usual_s = self.step_s
        self.step_s *= 4 if self.random.random() < HICCUPS else 1
        try:
            return super().measure(spec)
        finally:
            self.step_s = usual_s


def searched(slots, seed):
    step_s = 0.04 * np.random.default_rng([seed, slots]).lognormal(0, PROCESS)
    queue = Unsteady(slots, step_s=step_s, noise=NOISE, drift=DRIFT, seed=[slots, seed])
    return find_answer(*probes_for(slo=SLO, seed=seed), queue.measure, checks_above=True)


def winners(first, others, repeats, random):
    """The shares of runs that the first setting wins, and that one of the two others wins."""
    counts = np.zeros(2)
    for _ in range(DRAWS):
        drawn = random.permutation(SEARCHES)[: 3 * repeats].reshape(3, repeats)
        settings = [merged([pool[at] for at in row]) for pool, row in zip((first, others, others), drawn)]
        for index, each in enumerate(settings):
            each.varied = {"first": index == 0}
        for each in ranked(settings):
            counts[0 if each.varied["first"] else 1] += each.winner
    return counts / DRAWS


def main():
    print(
        f"simulated: {NOISE:.0%} noise a request, {DRIFT:.0%} a probe, {PROCESS:.0%} a process, {HICCUPS:.0%} "
        f"of probes 4× slower; {DRAWS} runs drawn from {SEARCHES} searches of each size"
    )
    found = {slots: [searched(slots, seed) for seed in range(SEARCHES)] for slots in (SLOTS, 30, 36)}
    random, too_many = np.random.default_rng(0), False
    for slots, searches in found.items():
        for repeats in (1, 3):
            right, wrong = winners(searches, found[SLOTS], repeats, random)
            if slots == SLOTS:
                too_many |= right + wrong > 0.05
                print(f"equal, --repeat {repeats}: a winner in {right + wrong:.1%} (target: at most 5%)")
            else:
                print(
                    f"{slots / SLOTS - 1:+.0%} slots, --repeat {repeats}: wins {right:.1%}, loses {wrong:.1%}"
                )
    return int(too_many)


if __name__ == "__main__":
    sys.exit(main())
