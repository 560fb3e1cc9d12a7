"""The measuring commands: the grid sweep, `throughput` and `capacity`."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from profile_generation.backends.table import BACKENDS
from profile_generation.cli.parser import Parser
from profile_generation.errors import UsageError
from profile_generation.settings.option import Option, flag, options_of
from profile_generation.settings.settings import GROUPS, OPTIONS, known_name, make_settings
from profile_generation.version import __version__

if TYPE_CHECKING:
    from profile_generation.store.schema.run import Run

_DESCRIPTIONS = {
    "sweep": """\
Measure first-token and per-token latency, throughput and memory over a grid of
concurrencies and prompt/completion lengths, each point in a fresh process.

commands, each with its own --help:
  sweep        this one, which need not be named
  throughput   real or random traffic from a data set
  capacity     the highest load that meets latency objectives
  report       CSV, tables and HTML again from a saved run
  compare      what really changed between two runs
  predict      other loads, capacity and cost, from a saved run
  doctor       what is installed, what would run and what is missing
  calibrate    the profiler's own error on this machine""",
    "throughput": "Measure latency and throughput on requests from a data set, or on random ones.",
    "capacity": "Find the highest concurrency or arrival rate that meets latency objectives.",
}
_EXAMPLES = {
    "sweep": """\
  profile-generation internlm/internlm2_5-7b-chat
  profile-generation MODEL -c 1 16 -pt 128 2048 -ct 128 128 --backend pytorch
  profile-generation MODEL --vary quant-policy=0,8 --repeat 3 --out runs/kv
  profile-generation MODEL --url http://127.0.0.1:8000 -c 64 -pt 512 -ct 128
  profile-generation --resume --out runs/kv""",
    "throughput": """\
  profile-generation throughput sharegpt.json MODEL -c 256 -n 5000
  profile-generation throughput sharegpt.json MODEL --rate 2 4 8 -n 1000""",
    "capacity": """\
  profile-generation capacity MODEL --slo 'ttft.p99<=500ms' 'itl.p95<=50ms'
  profile-generation capacity MODEL --vary tp=1,2 --slo 'ttft.p95<=1s' \\
      --search rate --target-rate 40""",
}
_EXIT_STATUSES = """\
exit status: 0 every point is ok; 1 some point is not, the others are saved;
2 bad usage or input; 3 an objective failed; 130 interrupted, finished points saved"""
_SHAPES: dict[str, dict[str, Any]] = {
    "one": {},
    "switch": {"action": "store_true"},
    "optional": {"nargs": "?", "const": "auto"},
    "list": {"nargs": "+", "action": "extend"},
    "repeated": {"action": "append"},
}


def build_parser(command: str) -> Parser:
    program = "profile-generation" + ("" if command == "sweep" else f" {command}")
    positionals = [name for name in ("dataset", "model") if command in OPTIONS[name].commands]
    parser = Parser(
        prog=program,
        usage=f"{program} {'[DATASET] ' if len(positionals) > 1 else ''}MODEL [flags]",
        description=_DESCRIPTIONS[command],
        epilog=f"examples:\n{_EXAMPLES[command]}\n\n{_EXIT_STATUSES}",
    )
    for name in positionals:
        parser.add_argument(name, nargs="?", metavar=name.upper(), help=OPTIONS[name].help)
    parser.add_argument("--version", action="version", version=f"profile_generation {__version__}")
    parser.add_argument("--config", metavar="FILE", help="read flags from YAML; the command line wins")
    defaults = make_settings(command, {})
    for title, group in GROUPS.items():
        section = parser.add_argument_group(title)
        for name, option in options_of(group).items():
            if command in option.commands and option.shape not in ("positional", "config_only"):
                add_flag(section, name, option, getattr(defaults, name))
    return parser


def help_text(option: Option, default: object) -> str:
    text = option.help.replace("{backends}", ", ".join(BACKENDS))
    if default is not None and default is not False and default not in ((), {}) and "(default" not in text:
        text += f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
    return text


def add_flag(section: argparse._ArgumentGroup, name: str, option: Option, default: object) -> None:
    text = help_text(option, default)
    shape: dict[str, Any] = _SHAPES[option.shape] | ({"metavar": option.metavar} if option.metavar else {})
    section.add_argument(
        *sorted([*option.aliases, flag(name)], key=len),
        dest=name,
        default=None,
        help=text.replace("%", "%%"),
        **shape,
    )


def _refuse_other_commands_flags(command: str, words: Sequence[str]) -> None:
    """Name the command that such a flag belongs to. argparse would read the `-c` of `capacity` as `-ct`."""
    names = {each: name for name, option in OPTIONS.items() for each in (flag(name), *option.aliases)}
    for word in itertools.takewhile("--".__ne__, words):
        if name := names.get(word.partition("=")[0]):
            known_name(name, command)


def given_on(command: str, words: Sequence[str]) -> tuple[dict[str, Any], str | None]:
    """The raw settings on a command line, and its config file."""
    _refuse_other_commands_flags(command, words)
    given = {
        name: value for name, value in vars(build_parser(command).parse(words)).items() if value is not None
    }
    config = given.pop("config", None)
    if "dataset" in given and "model" not in given:
        given["model"] = given.pop("dataset")
    if "model" not in given and not config and not given.get("resume"):
        raise UsageError(
            "MODEL is missing. Name it first, before flags that take several values: "
            "profile-generation MODEL -c 1 16. See --help."
        )
    return given, config


def run(command: str, words: Sequence[str]) -> int:
    given, config = given_on(command, words)
    make_settings(command, given)  # a mistyped value is refused before the slow imports

    from profile_generation import launch
    from profile_generation.report.console import note
    from profile_generation.report.table import tidied
    from profile_generation.report.terminal import print_tables
    from profile_generation.sweep.outputs import CannotSave
    from profile_generation.sweep.resume import gather_settings

    settings = gather_settings(command, given, config)
    if settings.dry_run:
        print_tables(tidied(launch.preview(settings), "Not predicted"))
        return 0
    try:
        return exit_status(launch.measure(settings))
    except CannotSave as error:
        note(f"error: {error}")
        return 1


def exit_status(run: Run) -> int:
    from profile_generation.store.schema.traffic import answered_load

    if run.command == "capacity":
        if run.capacity and answered_load(run.capacity):
            return 0
        finished = all(each.outcome != "unfinished" for each in run.capacities)
        return 3 if finished and any(point.status == "ok" for point in run.points) else 1
    if any(point.status != "ok" for point in run.points):
        return 1
    return 3 if any(point.slo and not point.slo.met for point in run.points) else 0
