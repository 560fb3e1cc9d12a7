"""Whether `capacity` finds a sharp limit on an engine that runs in real time, for means, medians and tails.

A token takes 10 ms up to 23 requests at once, and 40 ms from 24. Each objective lies between the two.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests.support.command import measure

LIMIT = 23
ENGINE = ["m", "--backend", "tests.support.traffic_engines:Knee", "-pt", 8, "--max-concurrency", 32]
ENGINE += ["--engine-option", f"limit={LIMIT}", "--engine-option", "step_ms=10"]
#: The last size ends each probe before its first request does.
SIZES = {
    "short requests": (4, []),
    "long requests": (24, []),
    "requests above --duration": (24, ["--duration", 0.2]),
}
OBJECTIVES = ("itl.mean", "itl.p50", "itl.p95", "tpot.mean", "ttft.p50", "e2e.p50", "e2e.p90")


def search(size, objective):
    tokens, flags = SIZES[size]
    slo = f"{objective}<={30 * (tokens if objective.startswith('e2e') else 1)}ms"
    with tempfile.TemporaryDirectory() as folder:
        run = measure(folder, "capacity", *ENGINE, "-ct", tokens, *flags, "--slo", slo).run
    answer = run["capacity"]["concurrency"]
    print(f"{size}, {slo}: {answer} in {len(run['points'])} probes", flush=True)
    return answer


def main():
    with ThreadPoolExecutor(4) as pool:  # the engine mostly sleeps
        searches = [pool.submit(search, size, objective) for size in SIZES for objective in OBJECTIVES]
    right = sum(each.result() == LIMIT for each in searches)
    print(f"{right} of {len(searches)} searches found {LIMIT}")
    return int(right < len(searches))


if __name__ == "__main__":
    sys.exit(main())
