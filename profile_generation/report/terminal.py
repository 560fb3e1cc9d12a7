"""Tables and answers, as every command prints them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from profile_generation.report.console import folded, say, styled, width, write
from profile_generation.report.layout import lines_of
from profile_generation.report.table import Table, trimmed


def print_tables(tables: Iterable[Table]) -> None:
    """A column or table with nothing in it is left out. One that never had rows is its title and notes."""
    for whole in tables:
        table = trimmed(whole)
        if table.detail or not (table.rows or (table.notes and not whole.rows)):
            continue
        lines = ["", styled(folded(table.title), "bold"), *(lines_of(table, width()) if table.rows else [])]
        write(sys.stdout, "\n".join(lines + [styled(folded(line), "dim") for line in table.notes]))


def print_answer(sentences: str, beneath: Sequence[str] = ()) -> None:
    write(sys.stdout, "\n" + styled(folded(sentences), "bold"))
    for line in beneath:
        say(f"  {line}", hang=2)
