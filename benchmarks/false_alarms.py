"""How often each warning and finding is raised on a healthy run, and how often it catches a fault.

The first table is simulated and seeded: tests/support/noisy.py has the noise, and tests/support/alarms.py the faults.
The others take their noise from real runs.
"""

import argparse
import itertools
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from profile_generation.analysis import health, repeats, traffic
from profile_generation.analysis.point import recompute
from profile_generation.report.standing import fastest_of
from profile_generation.store.folder import load_run
from tests.support import alarms, noisy
from tests.support.alarms import analysed, drift, late_reads, late_sends, queue, raised, turn, winner

#: Each trial, and whether it has the samples to catch nine faults in ten. None may pass 5% of false alarms.
TRIALS = {
    "rounds_drift, -c 16": (drift(16), True),
    "rounds_drift, -c 16, warming up": (drift(16, shape=alarms.warming), True),
    "rounds_drift, -c 64, requests differ": (drift(64, spread=0.15), False),
    "rounds_drift, -c 16, requests differ": (drift(16, spread=0.15), False),
    "rounds_drift, -c 16, chunked prefill": (drift(16, prompts_a_step=1), False),
    "rounds_drift, -c 64, prefill in half of the steps": (drift(64, prompts_a_step=1), False),
    "rounds_drift, -c 16, twice the noise": (drift(16, noise=2), False),
    "rounds_drift, -c 1": (drift(1), False),
    "rounds_drift, -c 1, a fifth of the noise": (drift(1, noise=0.2), True),
    "rounds_drift, -c 1, requests differ": (drift(1, spread=0.15), False),
    "rounds_drift, -c 1 -tr 12": (drift(1, 12), True),
    "queue_growing, 48 requests": (queue(48), False),
    "queue_growing, 200 requests": (queue(200), True),
    "queue_growing, 200 in bursts": (queue(200, burstiness=0.25), False),
    "queue_growing, 200 on 32 slots": (queue(200, slots=32), False),
    "queue_growing, 1,000 at 97% load": (queue(1000, 0.97), True),
    "client_bound, 48 sends": (late_sends(48), False),
    "client_bound, 200 sends": (late_sends(200), False),
    "client_bound, 1,000 sends": (late_sends(1000), True),
    "client_bound, reads at -c 1": (late_reads(1), False),
    "client_bound, reads at -c 16": (late_reads(16), True),
    "split_queue, 1,000 requests": (late_sends(1000, "split_queue"), True),
    "gpu_throttled, 10 s": (alarms.throttling, True),
    "engine_queued, 100 requests": (alarms.engine_queue, True),
    "prompts_cached, 20 rows": (alarms.cached_prompts(20), False),
    "prompts_cached, 200 rows": (alarms.cached_prompts(200), True),
    "prefix_not_cached, 3 requests": (alarms.uncached_prefix(3), False),
    "prefix_not_cached, 48 requests": (alarms.uncached_prefix(48), True),
    "unexpected_cache_hits, 48 requests": (alarms.cache_hits(48), True),
    "stalls, -c 4": (alarms.stalls(4), True),
    "stalls, -c 1 -ct 6": (alarms.stalls(1, 6), False),
    "winner by 6%": (winner(0.06), False),
    "winner by 6%, requests differ": (winner(0.06, spread=0.15), False),
    "winner by 6%, a fifth of the noise": (winner(0.06, noise=0.2), True),
    "winner by 25%, --repeat 3": (winner(0.25, repeat=3), True),
    "turn by 40%": (turn(0.4), False),
    "turn by 40%, requests differ": (turn(0.4, spread=0.15), False),
    "turn by 40%, a fifth of the noise": (turn(0.4, noise=0.2), True),
}
#: In the public recordings, tokens that are closer than this come from one step.
SAME_STEP_MS = 4


def simulated(seeds, only):
    print(f"{f'simulated, {seeds} seeds':52} false  caught")
    missed = False
    for name, (trial, has_samples) in TRIALS.items():
        if any(word in name for word in only):
            false, caught = (alarms.rate(trial, faulty, seeds) for faulty in (False, True))
            # A rate from so many seeds is itself uncertain, so it may miss by one standard error.
            short = false > 0.05 or (has_samples and caught < 0.9 - (0.9 * 0.1 / seeds) ** 0.5)
            missed |= short
            print(f"{name:52} {false:5.1%} {caught:6.1%}{'  misses its target' if short else ''}", flush=True)
    return missed


def on_gpus(folder):
    """Windows of the default size from each level without failures, where nothing changes but by chance."""
    outcomes = {}
    for path in sorted(folder.glob("*.npz")):
        data = dict(np.load(path))
        for users in np.unique(data["users"]).tolist():
            rows = data["users"] == users
            if not (data["status"][rows] == 1).any():
                for name, outcome in _gpu_trials(data, rows, users):
                    outcomes.setdefault(name, []).append(outcome)
    for name, each in outcomes.items():
        print(f"real GPUs: {name:41} {np.mean(each):6.1%} of {len(each)}")


def _gpu_trials(data, rows, users):
    # The level's own steps, with their prefills, become those of a batch of 16 for three rounds.
    ends_ms = np.sort(data["chunk_ms"][np.repeat(rows, data["chunks"])]).astype(float)
    ends_ms = ends_ms[(np.diff(ends_ms, prepend=0) > SAME_STEP_MS) & (ends_ms < 120_000)]
    steps = noisy.ROUNDS * noisy.TOKENS
    edges = np.repeat(noisy.TOKENS * np.arange(noisy.ROUNDS), 16)[:, None] + np.arange(noisy.TOKENS + 1)
    points = []
    for first in range(0, min(len(ends_ms) - steps, 4 * steps), steps):
        steps_ms = np.diff(ends_ms[first : first + steps + 1])
        for name, factors in (("healthy", 1), ("30% drift", alarms.slowing(3)(np.linspace(0, 1, steps)))):
            recording = noisy.from_times(np.r_[0, (steps_ms * factors).cumsum()][edges], 16)
            yield f"rounds_drift, {name}", raised("rounds_drift", health, recording, concurrency=16)
            points += [analysed(repeats, [recording], concurrency=16)] if name == "healthy" else []
    for pair in zip(points[::2], points[1::2]):
        yield "winner of two windows of one level", not fastest_of(pair).close
    # A closed loop's queue is bounded, so its requests are those of an open loop that the engine keeps up with.
    done = rows & (data["status"] == 0) & (data["chunks"] > 0)
    first_ms = data["chunk_ms"][(data["chunks"].cumsum() - data["chunks"])[done]]
    times_ms = np.c_[data["start_ms"][done], first_ms].astype(float)[2 * users :]
    for first in range(0, min(len(times_ms) - 200, 800), 200):
        recording = noisy.from_times(times_ms[first : first + 200])
        yield "queue_growing, healthy", raised("queue_growing", traffic, recording, rate=1.0)


def on_run(folder):
    """A healthy run with many like points for each load. Its warnings as saved, and as they are computed now."""
    run = load_run(folder)
    saved = Counter(notice.code for point in run.points for notice in point.warnings)
    recompute(run)
    now = Counter(notice.code for point in run.points for notice in point.warnings)
    print(f"{folder.name}, {len(run.points)} points: saved {dict(saved)}; now {dict(now)}")
    by_load = sorted(run.points, key=lambda point: point.concurrency)
    for load, group in itertools.groupby(by_load, key=lambda point: point.concurrency):
        points = list(group)
        named = [not fastest_of(pair).close for pair in zip(points[::2], points[1::2])]
        drifted = sum(notice.code == "rounds_drift" for point in points for notice in point.warnings)
        print(
            f"  -c {load}: rounds_drift {drifted} of {len(points)}; a winner {sum(named)} of {len(named)} pairs"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="run folders of like points on a healthy engine")
    parser.add_argument(
        "--gpu-recordings", type=Path, help="a folder of IBM's LLM-Pilot token times, as .npz"
    )
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--only", nargs="+", default=[""], help="the simulated trials whose names hold these")
    arguments = parser.parse_args()
    for folder in arguments.runs:
        on_run(folder)
    if arguments.gpu_recordings:
        on_gpus(arguments.gpu_recordings)
    return int(arguments.seeds and simulated(arguments.seeds, arguments.only))


if __name__ == "__main__":
    sys.exit(main())
