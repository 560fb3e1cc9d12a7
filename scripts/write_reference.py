"""Write docs/flags.md and the index in docs/warnings.md from their declarations.

Run `python -m scripts.write_reference` after a change to a flag or a warning. A test holds the pages to it.
"""

import argparse
import re
from pathlib import Path

from profile_generation.cli.main import OTHER_COMMANDS, other_parser
from profile_generation.cli.measure import build_parser
from profile_generation.protocol.names import WARNINGS
from profile_generation.settings.option import COMMANDS
from profile_generation.settings.settings import OPTIONS

DOCS = Path(__file__).parents[1] / "docs"
BEGIN, END = "<!-- index: scripts/write_reference.py -->", "<!-- end of index -->"
_INTRODUCTION = """\
# Flags

<!-- Written by scripts/write_reference.py -->

`-h` shows a command's common flags, and `--help` all. The flags up to [report](#report) belong to `sweep` (the default
command), `throughput` and `capacity`, or to those in brackets. Each long flag is also a key of `--config`, and in
snake_case a keyword of `profile()`. `…` marks several values."""
_CODE = re.compile(r"'[\w.]+<=\w+'|(?<![\w-])--?[a-z][\w-]*|\{port\}|\b\w+_\w+(?:\.csv)?")


def _entry(action: argparse.Action, note: str = "") -> str:
    value = "" if action.nargs == 0 else f" {action.metavar or action.dest.upper()}"
    spelling = (", ".join(action.option_strings) + value + ("…" if action.nargs == "+" else "")).strip()
    text = _CODE.sub(r"`\g<0>`", action.help.replace("%%", "%"))
    return f"- `{spelling}`: {text}{note}"


def _own_actions(actions: list[argparse.Action]) -> list[argparse.Action]:
    return [action for action in actions if not {"-h", "--help", "--version"} & {*action.option_strings}]


def _measuring_sections() -> dict[str, list[str]]:
    """Each flag once, with the commands that take it and the defaults that differ between them."""
    sections: dict[str, dict[str, argparse.Action]] = {}
    for command in COMMANDS:
        for group in build_parser(command)._action_groups:
            title = "general" if group.title in ("positional arguments", "options") else group.title
            for action in _own_actions(group._group_actions):
                sections.setdefault(title, {}).setdefault(action.dest, action)
    order = ["config", *OPTIONS]
    return {
        title[0].upper() + title[1:]: [
            _entry(actions[name], _note(name)) for name in sorted(actions, key=order.index)
        ]
        for title, actions in sections.items()
    }


def _note(name: str) -> str:
    if name not in OPTIONS:
        return ""
    option, note = OPTIONS[name], ""
    # A help text that states its own default has the last word.
    for command, default in ({} if "(default:" in option.help else option.defaults).items():
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        note += f" ({command}: {'none' if shown is None else 'on' if shown is True else shown})"
    return note if option.commands == COMMANDS else f"{note} [{', '.join(option.commands)}]"


def _other_section(command: str) -> list[str]:
    actions = _own_actions(other_parser(command)._actions)
    borrowed = [a for a in actions if command == "predict" and a.dest in OPTIONS and a.option_strings]
    lines = [_entry(action) for action in actions if action not in borrowed]
    if borrowed:
        lines.append("- As above: " + ", ".join(f"`{action.option_strings[0]}`" for action in borrowed))
    return lines


def flags_page() -> str:
    sections = _measuring_sections() | {command: _other_section(command) for command in OTHER_COMMANDS}
    parts = [f"## {title}\n\n" + "\n".join(lines) for title, lines in sections.items()]
    return "\n\n".join([_INTRODUCTION, *parts]) + "\n"


def warnings_page() -> str:
    """The page as it stands, with a fresh index between its markers."""
    before, _, rest = (DOCS / "warnings.md").read_text(encoding="utf-8").partition(BEGIN)
    if END not in rest:
        raise SystemExit(f"docs/warnings.md needs the lines {BEGIN} and {END}, where the index goes.")
    lines = [f"- `{code}`: {each.meaning}; {each.remedy}." for code, each in sorted(WARNINGS.items())]
    return "\n".join([before + BEGIN, *lines, END + rest.partition(END)[2]])


PAGES = {"flags.md": flags_page, "warnings.md": warnings_page}

if __name__ == "__main__":
    for page, text in PAGES.items():
        (DOCS / page).write_text(text(), encoding="utf-8")
