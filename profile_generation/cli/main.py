"""The entry point: picks the command, and turns errors into exit statuses."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from profile_generation.cli import measure
from profile_generation.cli.parser import Parser
from profile_generation.errors import UsageError

MEASURING_COMMANDS = ("sweep", "throughput", "capacity")
OTHER_COMMANDS = ("report", "compare", "predict", "doctor", "calibrate")


def other_parser(command: str) -> Parser:
    module = importlib.import_module(f"profile_generation.cli.{command}")
    parser = Parser(prog=f"profile-generation {command}", description=module.__doc__)
    module.add_arguments(parser)
    names = [f"[{a.metavar}]" if a.nargs == "?" else str(a.metavar) for a in parser._get_positional_actions()]
    parser.usage = " ".join([parser.prog, *names, "[flags]"])
    parser.set_defaults(run_command=module.run)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    command = words[0] if words else None
    try:
        if command in OTHER_COMMANDS:
            arguments = other_parser(words[0]).parse(words[1:])
            return int(arguments.run_command(arguments))
        if command in MEASURING_COMMANDS:
            return measure.run(words[0], words[1:])
        return measure.run("sweep", words)
    except UsageError as error:
        _complain(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        _complain("Interrupted.")
        return 130


def _complain(text: str) -> None:
    from profile_generation.report.console import note

    note(text)
