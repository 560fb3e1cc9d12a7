"""How a table shows that a figure is simulated, an estimate, the engine's word or absent."""

from __future__ import annotations

from profile_generation.report.table import ABSENT
from profile_generation.store.schema.run import Point

_MARKS = {"estimated": "~", "engine": "†"}


def titled(title: str, points: list[Point]) -> str:
    return title + " (simulated)" * any(point.simulated for point in points)


def source_notes(points: list[Point], names: dict[str, str]) -> list[str]:
    """One line for each distinct estimate or absence. `names` has the words for each key of `sources`."""
    found: dict[str, dict[str, None]] = {}
    for key, words in names.items():
        for point in points:
            if ":" in (source := point.sources.get(key, "")):
                found.setdefault(source, {})[words] = None
    lines = []
    for source, words_found in found.items():
        kind, _, why = source.partition(": ")
        lines.append(f"{_MARKS.get(kind, ABSENT)} {', '.join(words_found)}: {why}.")
    return lines


def marked(text: str, source: str) -> str:
    """A cell, with a sign if it is an estimate or the engine's word."""
    return text if text == ABSENT else _MARKS.get(source.partition(":")[0], "") + text
