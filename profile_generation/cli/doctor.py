"""What is installed, what would run, what is missing and the command that mends it. Only --gpu-check loads engines."""

from __future__ import annotations

import argparse
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", type=os.path.expanduser, metavar="MODEL", help="also check this model's files"
    )
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        type=os.path.expanduser,
        metavar="PATH",
        help="look for engines in this interpreter; with --gpu-check, in these too (repeatable)",
    )
    parser.add_argument(
        "--gpu-check",
        action="store_true",
        help="instead, run each engine with MODEL, and compare our figures with nvidia-smi and its own server",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.gpu_check:
        from profile_generation.diagnostics.gpu_check import gpu_check

        return gpu_check(arguments.model, arguments.python)

    from profile_generation.diagnostics.doctor import examine
    from profile_generation.report.console import say

    problems = 0
    for check in examine(arguments.model, arguments.python[-1] if arguments.python else None):
        line = f"{'!' if check.remedy else ' '} {check.topic:<14}{check.text}"
        say(line, hang=16 - (len(line) - len(line.lstrip())))
        if check.remedy:
            say(f"{'':<16}to mend it: {check.remedy}")
            problems += 1
    plural = "s" if problems > 1 else ""
    say(f"\n{problems} problem{plural}, marked with !" if problems else "\nNo problems found.")
    return 0
