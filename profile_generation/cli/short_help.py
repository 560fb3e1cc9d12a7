"""`-h`: one screen with the flags that most people need. Their words come from the full help."""

from __future__ import annotations

import argparse
import re
import textwrap
from typing import NamedTuple

_COLUMNS = 79
_DEFAULT = re.compile(r" \(default: [^)]*\)")


class _Screen(NamedTuple):
    flags: str
    example: str


#: By command. Every command's positional arguments are shown too.
_SCREENS = {
    "sweep": _Screen(
        "-c -pt -ct --backend --url --vary --slo --repeat --out --dry-run --verbose",
        "MODEL -c 1 16 -pt 128 2048 -ct 128 128",
    ),
    "throughput": _Screen(
        "-c --rate -n --output-len --backend --url --slo --out --dry-run --verbose",
        "throughput sharegpt.json MODEL --rate 2 4 8 -n 1000",
    ),
    "capacity": _Screen(
        "--slo -pt -ct --search --target-rate --backend --url --vary --out --verbose",
        "capacity MODEL --slo 'ttft.p99<=500ms'",
    ),
    "report": _Screen("--group-by", "report runs/a"),
    "compare": _Screen(
        "--by --baseline --fail-if-worse --json --markdown --html", "compare runs/a runs/b --fail-if-worse 5%"
    ),
    "predict": _Screen(
        "-c -pt -ct --rate --slo --target-rate --gpu-hour-price --json",
        "predict runs/a -c 8 64 -pt 1000 -ct 200",
    ),
    "doctor": _Screen("--python --gpu-check", "doctor MODEL"),
    "calibrate": _Screen("--mode --max-concurrency --gap-ms --tolerance", "calibrate --mode http"),
}


def short_help(parser: argparse.ArgumentParser) -> str:
    program, _, command = parser.prog.partition(" ")
    screen = _SCREENS[command or "sweep"]
    positionals = {str(action.metavar): action for action in parser._actions if not action.option_strings}
    actions = positionals | {
        _spelling(flag, action): action
        for flag in screen.flags.split()
        for action in [parser._option_string_actions[flag]]
    }
    summary = re.split(r"(?<=\.)\s", parser.description or "")[0]
    lines = [f"usage: {parser.usage}", *textwrap.wrap(summary, _COLUMNS), ""]
    indent = max(map(len, actions)) + 4
    for name, action in actions.items():
        text = _first_clause((action.help or "").replace("%%", "%"), _COLUMNS - indent)
        lines += textwrap.wrap(
            text, _COLUMNS, initial_indent=f"  {name}".ljust(indent), subsequent_indent=" " * indent
        )
    lines += ["", f"example: {program} {screen.example}"]
    if not command:
        lines.append(f"commands: {' '.join(_SCREENS)}")
    return "\n".join([*lines, "--help has every flag in full."])


def _spelling(flag: str, action: argparse.Action) -> str:
    if action.nargs == 0:
        return flag
    return f"{flag} {action.metavar or action.dest.upper()}{' ...' if action.nargs == '+' else ''}"


def _first_clause(text: str, room: int) -> str:
    """The help up to its first semicolon, with the default if that takes no further line."""
    clause = _DEFAULT.sub("", text).partition("; ")[0]
    whole = clause + "".join(_DEFAULT.findall(text))
    return whole if len(textwrap.wrap(whole, room)) == len(textwrap.wrap(clause, room)) else clause
