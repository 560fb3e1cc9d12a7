"""A table as lines that fit a width. No figure is ever cut or folded.

Each step is taken only if the table is still too wide: a name that many rows share becomes their heading,
words are folded, and the last columns move to a second block beneath.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len

from profile_generation.protocol.scrubbing import plain
from profile_generation.report.console import wrapped
from profile_generation.report.table import Table, numeric_columns, trimmed

_GAP = "  "
#: A column of words is folded no narrower than the first, and is never wider than the second.
_NARROWEST, _WIDEST = 20, 80


@dataclass
class _Column:
    header: list[str]
    cells: list[str]
    is_numeric: bool
    width: int

    @property
    def least(self) -> int:
        return self.width if self.is_numeric else min(self.width, _NARROWEST)


def _columns(table: Table) -> list[_Column]:
    columns = []
    for index, is_numeric in enumerate(numeric_columns(table)):
        header = plain(table.headers[index]).split("\n")
        cells = [plain(row[index]).expandtabs(1) for row in table.rows]
        widest = max(cell_len(line) for text in header + cells for line in text.split("\n"))
        columns.append(_Column(header, cells, is_numeric, min(widest, _WIDEST) if index else widest))
    return columns


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _headed(table: Table, width: int) -> tuple[list[_Column], list[str], bool]:
    """The columns, each row's heading or "", and whether they fit with one line a row."""
    columns = _columns(table)
    names, widths = columns[0].cells, [column.width for column in columns]
    if _span(widths) > width and columns[2:] and 2 * len(list(itertools.groupby(names))) <= len(names):
        return columns[1:], names, _span([0, *widths[1:]]) <= width
    return columns, [""] * len(names), _span(widths) <= width


def sparing(table: Table, width: int, *orders: Sequence[str]) -> Table:
    """The table without its empty columns, and without as many spare ones as it takes to fit.

    Each of the `orders` lists spare columns as they go. A later one is taken only if it alone fits.
    """
    tables = [_without(trimmed(table), width, spare) for spare in orders]
    return next((each for each in tables if not each.rows or _headed(each, width)[2]), tables[0])


def _without(table: Table, width: int, spare: Sequence[str]) -> Table:
    for header in spare:
        if header in table.headers and not _headed(table, width)[2]:
            at = table.headers.index(header)
            table = trimmed(replace(table, rows=[[*row[:at], "", *row[at + 1 :]] for row in table.rows]))
    return table


def lines_of(table: Table, width: int) -> list[str]:
    columns, headings, _ = _headed(table, width)
    indent = _GAP if any(headings) else ""
    width -= len(indent)
    # Where the first column does not tell the rows apart, a later block repeats the second too.
    is_enough = len(set(zip(headings, columns[0].cells))) == len(headings) or len(columns) < 3
    keys = columns[: 1 if is_enough else 2]
    blocks: list[list[_Column]] = [[]]
    for column in columns[len(keys) :]:
        if blocks[-1] and _span([each.least for each in (*keys, *blocks[-1], column)]) > width:
            blocks.append([])
        blocks[-1].append(column)
    return [line for block in blocks for line in ("", *_block(keys + block, headings, indent, width))][1:]


def _block(columns: list[_Column], headings: list[str], indent: str, width: int) -> Iterator[str]:
    widths = [column.width for column in columns]
    while _span(widths) > width and max(widths) > 1:
        foldable = [n for n, column in enumerate(columns) if widths[n] > column.least]
        widths[max(foldable or range(len(widths)), key=widths.__getitem__)] -= 1

    def row(texts: list[str], is_header: bool = False) -> Iterator[str]:
        cells = [
            [part for line in text.split("\n") for part in wrapped(line, room)]
            for text, room in zip(texts, widths)
        ]
        height = max(map(len, cells))
        if is_header:
            cells = [[""] * (height - len(cell)) + cell for cell in cells]
        for parts in itertools.zip_longest(*cells, fillvalue=""):
            yield (indent + _GAP.join(map(_padded, parts, widths, columns))).rstrip()

    yield from row(["\n".join(column.header) for column in columns], is_header=True)
    yield "─" * (len(indent) + _span(widths))
    for index, heading in enumerate(headings):
        if heading and (index == 0 or heading != headings[index - 1]):
            yield from wrapped(heading, width)
        yield from row([column.cells[index] for column in columns])


def _padded(text: str, width: int, column: _Column) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if column.is_numeric else text + padding
