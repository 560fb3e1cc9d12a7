"""How late in-process sessions stamp a token, against a separate producer that stamps it when it is ready.

python -m benchmarks.stamp_error [--switch-interval-ms 5 0.5]

The error includes the trip through a socket, which the first row shows: a bare blocking read.
"""

import argparse
import socket
import sys
import time

import numpy as np

from profile_generation.report.table import Table, figure
from profile_generation.report.terminal import print_tables
from profile_generation.runner.calibrate import ROUNDS, Probe
from profile_generation.runner.reference_engine import Threads
from profile_generation.runner.reference_replies import Schedule
from profile_generation.runner.reference_truth import reference, stamp_errors_ms

SESSIONS = {"threads": (8, 64, 256), "tasks": (8, 256, 1024, 4096)}
TOKENS = 64


class Switching(Threads):
    """Runs in the worker, and sets its interpreter's switch interval."""

    def __init__(self, model, options):
        super().__init__(model, options)
        sys.setswitchinterval(options["switch_interval_ms"] / 1e3)


def bare_read_errors_ms(server):
    stamps = []
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /ticks/0/%d HTTP/1.1\r\n\r\n" % TOKENS)
        while len(stamps) < TOKENS and connection.recv(1):
            stamps.append(time.monotonic_ns())
    return (np.array(stamps) - server.truth(1).chunk_ns) / 1e6


def cells(errors_ms):
    return [figure(value) for value in np.percentile(errors_ms, [50, 99, 100])]


def rows(server, name, probe, counts):
    with probe:
        for sessions in counts:
            measured, truth = probe.measure(sessions, TOKENS)
            seconds = (truth.chunk_ns.max() - truth.start_ns) / 1e9
            pauses_ms = measured.series.get("gc_pause_ms", (None, np.empty(0)))[1]
            yield [
                name,
                f"{sessions:,}",
                figure(sessions * ROUNDS * TOKENS / seconds),
                *cells(stamp_errors_ms(measured, truth)),
                figure(pauses_ms.max(initial=0)),
            ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gap-ms", type=float, default=25)
    parser.add_argument(
        "--switch-interval-ms", type=float, nargs="*", default=[], help="try these on threads"
    )
    arguments = parser.parse_args()
    with reference(Schedule(gap_ms=arguments.gap_ms)) as server:
        found = [["bare read", "1", "", *cells(bare_read_errors_ms(server)), ""]]
        for mode, counts in SESSIONS.items():
            found += rows(server, mode, Probe(mode, server), counts)
        for interval_ms in arguments.switch_interval_ms:
            probe = Probe("threads", server)
            probe.load.backend = "benchmarks.stamp_error:Switching"
            probe.load.options["switch_interval_ms"] = interval_ms
            found += rows(server, f"threads, switch {interval_ms:g} ms", probe, SESSIONS["threads"])
    headers = ["sessions on", "sessions", "tok/s", "p50 ms", "p99 ms", "max ms", "longest GC\npause ms"]
    print_tables([Table("Stamp error for each token", headers, found)])


if __name__ == "__main__":
    main()
