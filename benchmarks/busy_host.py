"""How often `host_busy` is right: real computation, with a real neighbour during every second point.

Run it on an idle Linux machine with two cores or more: `python -m benchmarks.busy_host [CASE ...]`.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from profile_generation.analysis import host
from profile_generation.analysis.point import load_point_data
from profile_generation.store.folder import load_run
from tests.support.command import measure
from tests.support.llama_server import MODEL, llama_command, running
from tests.support.tiny_model import tiny_model

CORES = sorted(os.sched_getaffinity(0))
#: The neighbour computes once in each period, for its share of it.
PERIOD_S = 0.25
#: For each case, the cores that the engine may use, its threads, and how it is reached.
CASES = {
    "one-core": (CORES[:1], 1, "--server-cmd"),
    "all-cores": (CORES, len(CORES), "--server-cmd"),
    "more-threads": (CORES[:1], 2, "--url"),
    "in-process": (CORES[:1], 1, "transformers"),
}


def neighbour(points, share):
    """Busy while the run has an even number of points."""
    while True:
        began_s, until_s = time.monotonic(), time.thread_time() + float(share) * PERIOD_S
        if os.path.isdir(points) and len(os.listdir(points)) % 2 == 0:
            while time.thread_time() < until_s:
                pass
        time.sleep(max(began_s + PERIOD_S - time.monotonic(), 0))


def record(folder, case, pairs, share):
    cores, threads, way = CASES[case]
    pinned = ["taskset", "-c", ",".join(map(str, cores))]
    server = " ".join([*pinned, llama_command("-t", threads, "--log-disable")])
    with contextlib.ExitStack() as stack:
        if way == "transformers":
            engine = [tiny_model(), "--backend", way, "--worker-prefix", " ".join(pinned)]
        else:
            target = stack.enter_context(running(server)) if way == "--url" else server
            engine = [MODEL, way, target, "--tokenizer", tiny_model()]
        command = [sys.executable, "-m", __spec__.name, "neighbour", folder / "run" / "points", str(share)]
        stack.callback(stack.enter_context(subprocess.Popen([*pinned, *command])).kill)
        # The prompts differ by a token, only to tell the points apart.
        shapes = ["-pt", *range(64, 64 + 2 * pairs), "-ct", *[16 if way == "--url" else 64] * (2 * pairs)]
        flags = [*engine, "-c", 2, *shapes, "--duration", 1.5, "--reuse-engine"]
        done = measure(folder, *flags, env={"OMP_NUM_THREADS": str(threads)})
        assert done.status == 0, done.output


def judge(folder, case):
    run = load_run(folder / "run")
    warned = [any(notice.code == "host_busy" for notice in point.warnings) for point in run.points]
    speeds = [point.metrics.output_tok_per_s for point in run.points]
    cost = statistics.median(1 - busy / quiet for quiet, busy in zip(speeds[::2], speeds[1::2]))
    measured = [load_point_data(run, point)[0].measured[0] for point in run.points]
    lost = [host.delays(each.recording, each.samples).lost for each in measured]
    pairs = len(warned) // 2
    print(
        f"{case}: alone, warned on {sum(warned[::2])} of {pairs} (median lost {statistics.median(lost[::2]):.1%}); "
        f"with a neighbour that cost {cost:.0%} of the throughput, on {sum(warned[1::2])} of {pairs} "
        f"(median lost {statistics.median(lost[1::2]):.1%})"
    )
    return warned[::2], warned[1::2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=" ".join(CASES))
    parser.add_argument("--pairs", type=int, default=10, help="points alone, and as many with the neighbour")
    parser.add_argument("--share", type=float, default=0.1, help="of one core, which the neighbour takes")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the runs. Those already there are only judged."
    )
    options, false_alarms, caught = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            folder = (options.keep or Path(scratch)).absolute() / case
            if not folder.exists():
                folder.mkdir(parents=True)
                record(folder, case, options.pairs, options.share)
            alone, disturbed = judge(folder, case)
            false_alarms += alone
            caught += disturbed
    print(
        f"false alarms {statistics.mean(false_alarms):.0%} (target 5%), caught {statistics.mean(caught):.0%} (target 90%)"
    )
    return int(statistics.mean(false_alarms) > 0.05 or statistics.mean(caught) < 0.9)


if __name__ == "__main__":
    sys.exit(neighbour(*sys.argv[2:]) if sys.argv[1:2] == ["neighbour"] else main())
