"""argparse, with errors and help in our manner."""

from __future__ import annotations

import argparse
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

from profile_generation.cli.short_help import short_help
from profile_generation.errors import UsageError, did_you_mean

_MAY_HOLD_A_KEY = ("--header", "--server-cmd", "--extra-body")


class _ShortHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser._print_message(short_help(parser) + "\n", sys.stdout)
        parser.exit()


class _Formatter(argparse.HelpFormatter):
    """Folds the paragraphs of a description or an epilog, and keeps the lines of a list or of examples."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n\n".join(
            part if "\n  " in part else textwrap.fill(part, width) for part in text.split("\n\n")
        )


class Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, add_help=False, formatter_class=_Formatter, **arguments)
        self.add_argument(
            "-h", action=_ShortHelp, nargs=0, default=argparse.SUPPRESS, help="show the common flags"
        )
        self.add_argument("--help", action="help", help="show all flags")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See '{self.prog} --help'.")

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        flags = {flag for action in self._actions for flag in action.option_strings}
        for word in words[: words.index("--")] if "--" in words else words:
            name = word.partition("=")[0]
            if re.fullmatch(r"--[\w-]+", name) and name not in flags:
                raise UsageError(
                    f"{name} is not a flag of '{self.prog}'.{did_you_mean(name, flags)} See --help."
                )
        arguments, stray = self.parse_known_intermixed_args(words)
        if stray and any(word.startswith(_MAY_HOLD_A_KEY) for word in words):
            self.error(
                f"{len(stray)} stray words, not shown in case one is a key. Quote a value that has spaces"
            )
        if stray:
            self.error(f"unrecognized arguments: {' '.join(stray)}")
        return arguments
