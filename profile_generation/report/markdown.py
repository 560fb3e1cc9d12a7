"""Headlines and tables as GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable

from profile_generation.protocol.scrubbing import plain
from profile_generation.report.headline import Headline
from profile_generation.report.table import Table, numeric_columns

# An underscore inside a word marks nothing up, and names such as ttft_ms stay readable as source.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARK = re.compile(r"^(\d*)([-+.)])(?=\s|$)")


def escape(text: str) -> str:
    """One line that renders as the text itself."""
    return _LIST_MARK.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", " ".join(plain(text).split())))


def markdown(tables: Iterable[Table]) -> str:
    return "\n".join(map(_table, tables))


def headline_blocks(answer: Headline) -> list[str]:
    blocks = [f"**{escape(answer.lead)}** {escape(answer.text)}"]
    blocks += _body(answer.table) if answer.table else []
    bullets = answer.doubts if answer.table else answer.lines + answer.doubts
    return [*blocks, "\n".join(f"- {escape(line)}" for line in bullets)] if bullets else blocks


def fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks inside."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _table(table: Table) -> str:
    return "\n\n".join([f"## {escape(table.title)}", *_body(table)]) + "\n"


def _body(table: Table) -> list[str]:
    """Markdown has no colour, so a bad cell is bold."""
    rows = [
        [
            f"**{escape(cell)}**" if table.tones.get((row, n)) == "bad" else escape(cell)
            for n, cell in enumerate(cells)
        ]
        for row, cells in enumerate(table.rows)
    ]
    rule = "|" + "|".join("---:" if right else "---" for right in numeric_columns(table)) + "|"
    grid = ["\n".join([_row(map(escape, table.headers)), rule, *map(_row, rows)])] if rows else []
    return [*grid, *map(escape, table.notes)]


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"
