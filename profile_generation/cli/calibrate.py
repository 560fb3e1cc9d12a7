"""The profiler's own error and ceiling on this machine.

Starts a reference server that notes its own times, climbs in streams, and compares our figures with its.
It takes about a minute, and wants an idle machine.
"""

from __future__ import annotations

import argparse
from typing import Any

from profile_generation.settings.grid import MAX_SESSIONS
from profile_generation.settings.values import Parser, choice, integer, number

MODES = ("http", "threads", "tasks")


def _typed(parse: Parser[Any]) -> Parser[Any]:
    def checked(raw: str) -> Any:
        try:
            return parse(raw)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"expected {expected}, got '{raw}'") from None

    return checked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mode",
        nargs="+",
        type=_typed(choice(*MODES)),
        default=MODES,
        help="http (servers), threads or tasks (in-process engines); default: all three",
    )
    parser.add_argument(
        "--max-concurrency",
        type=_typed(integer(1, MAX_SESSIONS)),
        default=4096,
        metavar="N",
        help="climb no higher than N streams (default: 4096)",
    )
    parser.add_argument(
        "--gap-ms",
        type=_typed(number(0.1, 1000)),
        default=25.0,
        metavar="MS",
        help="the time between a stream's tokens; use your engine's (default: 25)",
    )
    parser.add_argument(
        "--tolerance",
        type=_typed(lambda raw: number(0, 100, above=True)(raw.removesuffix("%"))),
        default=2.0,
        metavar="PERCENT",
        help="the error up to which a figure is trusted (default: 2)",
    )


def run(arguments: argparse.Namespace) -> int:
    from profile_generation.diagnostics.calibrate import run_ladder, table, verdict
    from profile_generation.report.console import say
    from profile_generation.report.terminal import print_answer, print_tables

    status = 0
    for mode in dict.fromkeys(arguments.mode):
        steps = []
        for step in run_ladder(mode, arguments.max_concurrency, arguments.gap_ms, arguments.tolerance / 100):
            say(f"{mode}, {step.streams:,} streams: {'not trusted' if step.problem else 'trusted'}")
            steps.append(step)
        print_tables([table(mode, steps, arguments.gap_ms, arguments.tolerance / 100)])
        print_answer(verdict(steps))
        if steps[0].true is None:
            status = 1
    return status
