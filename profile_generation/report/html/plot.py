"""The pieces that every chart is made of.

A chart is a plotly figure, less what depends on the reader's selection, theme and screen: `assets/figure.js` adds
that. A colour is the name of a CSS variable. A trace's `meta` says which `curve` or `point` it belongs to, and its
`customdata` names the point of each marker or bar.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from profile_generation.store.recording import Floats

Json = dict[str, Any]
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down")


@dataclass(frozen=True)
class Chart:
    id: str
    title: str
    caption: str
    traces: list[Json]
    layout: Json
    wide: bool = False
    height_px: int = 300
    #: The id of each row's point, in a chart of one bar a point.
    rows: list[str] = field(default_factory=list)


def text(users: str) -> str:
    """Plotly reads a subset of HTML in every label, and `%{…}` in some."""
    return html.escape(users, quote=False).replace("%{", "%\u200b{")


def colour(index: int) -> str:
    """The page makes up further colours where the style sheet has too few."""
    return f"--series-{index}"


def symbol(index: int) -> str:
    return _SYMBOLS[index % len(_SYMBOLS)]


def rounded(values: Sequence[float | None] | Floats, digits: int = 4) -> list[float]:
    """To significant digits, which is all that a chart shows. NaN becomes null in JSON."""
    return [float(f"{value:.{digits}g}") for value in np.asarray(values, np.float64).tolist()]


def axis(title: str, **more: Any) -> Json:
    return {"title": {"text": title}, **more}


def value_axis(title: str) -> Json:
    """An axis whose range and scale the page fits to the traces that are selected."""
    return axis(title, fitted=True)


def log_axis(title: str, ticks: Sequence[float]) -> Json:
    return axis(title, type="log", tickvals=list(ticks), ticktext=[f"{tick:,.10g}" for tick in ticks])


def values_of(traces: Iterable[Json], key: str) -> list[float]:
    return [value for trace in traces for value in trace[key]]


def limit_line(along: str, value: float, words: str) -> Json:
    """A dashed line across the whole chart, at `value` on the axis `along`."""
    across = "y" if along == "x" else "x"
    return {
        "type": "line",
        f"{along}0": value,
        f"{along}1": value,
        f"{across}ref": "paper",
        f"{across}0": 0,
        f"{across}1": 1,
        "line": {"color": "--bad", "width": 1.5, "dash": "dash"},
        "name": text(f"objective {words}"),
    }
