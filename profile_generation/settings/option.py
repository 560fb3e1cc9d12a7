"""How a setting is declared: once, for the command line, config files and the Python API alike."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from profile_generation.settings.values import Parser

T = TypeVar("T")
COMMANDS = ("sweep", "throughput", "capacity")
#: Settings whose flag has a plainer name than the one under which runs are saved. Both are accepted.
_RENAMED = {"sharegpt_output_len": "output_len"}
FlagShape = Literal["one", "optional", "list", "repeated", "switch", "positional", "config_only"]


@dataclasses.dataclass(frozen=True)
class Option:
    """How one flag is parsed and shown."""

    parse: Parser[Any]
    help: str
    metavar: str | None
    #: How it is written on the command line. "optional" may stand without a value, which means "auto".
    shape: FlagShape
    aliases: tuple[str, ...]
    commands: tuple[str, ...]
    #: Defaults that differ for a command.
    defaults: Mapping[str, Any]
    #: Whether the value shapes the figures. If so, `--resume` refuses another.
    affects_results: bool


def option(
    default: T,
    parse: Parser[Any],
    help: str,
    metavar: str | None = None,
    *,
    shape: FlagShape = "one",
    aliases: tuple[str, ...] = (),
    commands: tuple[str, ...] = COMMANDS,
    defaults: Mapping[str, Any] | None = None,
    affects_results: bool = True,
) -> T:
    """A dataclass field that is also the flag of the same name. A default of False makes a switch."""
    shape = "switch" if default is False else shape
    described = Option(parse, help, metavar, shape, aliases, commands, defaults or {}, affects_results)
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={"option": described})


def options_of(group: type[Any]) -> dict[str, Option]:
    return {f.name: f.metadata["option"] for f in dataclasses.fields(group) if "option" in f.metadata}


def flag(name: str) -> str:
    """The flag of a setting: `top_k` is `--top-k`, and `async_` is `--async`."""
    return "--" + _RENAMED.get(name, name).rstrip("_").replace("_", "-")
