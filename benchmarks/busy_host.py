"""How often `host_busy` is right: real computation, with a real neighbour during every second point.

A point is left out if programs that the benchmark did not start, or steal, took over 2% of the cores: it was not
alone. The former is read from those programs' own clocks, which the monitor never looks at. On a machine that is
not idle, keep the benchmark to one core: `taskset -c 1 python -m benchmarks.busy_host [CASE ...]`.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.usage import is_ours
from profile_generation.analysis import host
from profile_generation.analysis.latency import window_ns
from profile_generation.analysis.point import load_point_data
from profile_generation.store.folder import load_run
from profile_generation.store.schema.run import has_warning
from profile_generation.system import scheduler
from tests.support.command import measure
from tests.support.llama_server import MODEL, llama_command, running
from tests.support.tiny_model import tiny_model

CORES = sorted(os.sched_getaffinity(0))
#: The neighbour computes once in each period, for its share of it.
PERIOD_S = 0.25
MOST_STRAY_SHARE = 0.02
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


def witness(path, ended):
    """Save the times, and the cumulative ns for which strangers ran on our cores.

    Where it has no core of its own, this thread is a neighbour too. So it reads little but each process's clock.
    """
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, set(range(os.cpu_count())) - set(CORES))
    before, rows, total_ns = {}, [], 0
    while not ended.wait(0.2):
        now = {pid: scheduler.process_run_ns(pid) or 0 for pid in psutil.pids()}
        ran = {pid: run_ns - before.get(pid, 0) for pid, run_ns in now.items() if rows}
        total_ns += sum(
            run_ns
            for pid, run_ns in ran.items()
            if run_ns > 0 and not is_ours(pid) and scheduler.last_cpu(pid, pid) in CORES
        )
        before = now
        rows.append((time.monotonic_ns(), total_ns))
    np.save(path, rows)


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
        ended = threading.Event()
        watcher = threading.Thread(target=witness, args=(folder / "strangers.npy", ended))
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(ended.set)
        # The prompts differ by a token, only to tell the points apart.
        shapes = ["-pt", *range(64, 64 + 2 * pairs), "-ct", *[16 if way == "--url" else 64] * (2 * pairs)]
        flags = [*engine, "-c", 2, *shapes, "--duration", 1, "--reuse-engine"]
        done = measure(folder, *flags, env={"OMP_NUM_THREADS": str(threads)})
        assert done.status == 0, done.output


def judge(folder, case):
    """Whether each point warned: those that were alone, and those with only the neighbour."""
    run, strangers = load_run(folder / "run"), np.load(folder / "strangers.npy").T
    alone, disturbed = [], []
    for index, point in enumerate(run.points):
        measured = load_point_data(run, point)[0].measured[0]
        span_ns, delays = window_ns(measured.recording), host.delays(measured.recording, measured.samples)
        stray = np.ptp(np.interp(span_ns, *strangers)) / np.ptp(span_ns) / len(CORES) + delays.stolen
        if stray <= MOST_STRAY_SHARE:
            warned = has_warning(point, "host_busy")
            (disturbed if index % 2 else alone).append((warned, delays.lost))
    speeds = [point.metrics.output_tok_per_s for point in run.points]
    cost = statistics.median(1 - busy / quiet for quiet, busy in zip(speeds[::2], speeds[1::2]))
    left_out = len(speeds) - len(alone) - len(disturbed)
    print(f"{case}: the neighbour cost {cost:.0%} of the throughput; {left_out} points left out")
    for name, found in [("alone", alone), ("with the neighbour", disturbed)]:
        lost = " ".join(f"{share:.0%}" for _, share in found)
        print(f"  {name}: {sum(warned for warned, _ in found)} of {len(found)} warned; time lost: {lost}")
    return [warned for warned, _ in alone], [warned for warned, _ in disturbed]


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
    if not (false_alarms and caught):
        sys.exit("Too few points were free of other programs. Use a quieter machine.")
    false_rate, catch_rate = statistics.mean(false_alarms), statistics.mean(caught)
    print(f"false alarms {false_rate:.0%} (target 5%), caught {catch_rate:.0%} (target 90%)")
    return int(false_rate > 0.05 or catch_rate < 0.9)


if __name__ == "__main__":
    sys.exit(neighbour(*sys.argv[2:]) if sys.argv[1:2] == ["neighbour"] else main())
