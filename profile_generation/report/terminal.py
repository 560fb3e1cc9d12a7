"""Tables and answers, as every command prints them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from profile_generation.report.console import folded, styled, width, write
from profile_generation.report.layout import lines_of
from profile_generation.report.table import Table, trimmed


def print_tables(tables: Iterable[Table]) -> int:
    """Print them, and return the lines that they took.

    A column or table with nothing in it is left out. One that never had rows is its title and notes.
    """
    height = 0
    for whole in tables:
        table = trimmed(whole)
        if table.detail or not (table.rows or (table.notes and not whole.rows)):
            continue
        lines = ["", styled(folded(table.title), "bold"), *(lines_of(table, width()) if table.rows else [])]
        height += _print(lines + [styled(folded(line), "dim") for line in table.notes])
    return height


def print_answer(sentences: str, beneath: Sequence[str] = ()) -> int:
    """Print it, and return the lines that it took."""
    return _print(["", styled(folded(sentences), "bold"), *(folded(f"  {line}", hang=2) for line in beneath)])


def _print(texts: list[str]) -> int:
    write(sys.stdout, text := "\n".join(texts))
    return text.count("\n") + 1
