"""How well 1,000 arrivals a second keep their schedule, beside a loop that sleeps between sends."""

import sys
import tempfile
import time

import numpy as np

from profile_generation.store.recording import load_recording
from tests.support.command import measure

RATE, REQUESTS = 1000, 10_000


def sleeping_loop():
    start = time.monotonic()
    for _ in range(2000):
        time.sleep(1 / RATE)
    return 2000 / (time.monotonic() - start)


def main():
    print(f"{'sleep between sends':20} {sleeping_loop():7.1f}/s")
    worst = 0
    for sessions in ("tasks", "threads"):
        for arrival in ("constant", "poisson"):
            with tempfile.TemporaryDirectory() as folder:
                flags = f"m --backend simulated -pt 32 -ct 4 --rate {RATE} -n {REQUESTS} --arrival {arrival}"
                done = measure(folder, *flags.split(), "--engine-option", f"threads={sessions == 'threads'}")
                assert done.status == 0, done.output
                recording = load_recording(done.folder / "points" / done.points[0]["id"] / "0")
            sent = (REQUESTS - 1) / np.ptp(recording.request_sent_ns) * 1e9
            p50, p99 = np.percentile(recording.request_sent_ns - recording.request_start_ns, [50, 99]) / 1e6
            worst = max(worst, abs(sent / RATE - 1))
            print(
                f"{sessions + ', ' + arrival:20} {sent:7.1f}/s   send delay p50 {p50:.2f} ms, p99 {p99:.2f} ms"
            )
    print(f"simulated engine; furthest from the schedule: {worst:.3%} (target: within 1%)")
    return int(worst > 0.01)


if __name__ == "__main__":
    sys.exit(main())
