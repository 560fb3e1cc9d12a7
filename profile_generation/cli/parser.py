"""argparse, with errors and help in our manner."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from profile_generation.errors import UsageError, did_you_mean

_MAY_HOLD_A_KEY = ("--header", "--server-cmd", "--extra-body")


class Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **arguments
        )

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
