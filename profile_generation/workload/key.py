"""What tells one point of a run from another."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from msgspec import Struct


class PointKey(Struct, kw_only=True):
    """A point's place on each axis of the grid.

    A planned point, a saved point and a compared pair all extend it. So a field that is added here is saved,
    pairs the rows of `compare`, splits the curves, and appears in labels and as a CSV column.
    """

    #: None for an open loop without a cap.
    concurrency: int | None = None
    rate: float | None = None
    #: A trace's speed, where a run has several. A run's only speed is just a setting.
    replay_speed: float | None = None
    #: The lengths that were asked for. None where a data set gives them.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    #: The size of each request's synthetic images, such as "1024x768".
    image_size: str | None = None
    #: The point's value of each `--vary` key, and under "variant" the name of its variant.
    varied: dict[str, Any] = {}


#: The axes that have a short form in ids and labels, and a fixed CSV column.
_LETTERS = {"concurrency": "c", "rate": "r", "prompt_tokens": "p", "completion_tokens": "o"}


def axes(key: PointKey) -> dict[str, Any]:
    """The key's own fields, as keywords for a class that extends it."""
    return {name: getattr(key, name) for name in PointKey.__struct_fields__}


def shape_and_variant(key: object) -> dict[str, Any]:
    """The fields that a capacity search holds still, of anything that has them."""
    return {
        name: getattr(key, name) for name in ("prompt_tokens", "completion_tokens", "image_size", "varied")
    }


def named_axes(key: PointKey) -> dict[str, Any]:
    """The axes that are shown by name: the varied settings, and each field without a short form."""
    fields = {name: value for name, value in axes(key).items() if name not in (*_LETTERS, "varied")}
    return {name: value for name, value in fields.items() if value is not None} | key.varied


def identity(key: PointKey, *ignored: str) -> Hashable:
    """Equal for keys that differ at most in the `ignored` fields. A CSV gives varied values as text."""
    fields = axes(key) | {"varied": frozenset((name, str(value)) for name, value in key.varied.items())}
    return tuple(value for name, value in fields.items() if name not in ignored)


def point_id(position: int, key: PointKey) -> str:
    """A point's id, such as `003-c16-p128-o256`. The position alone makes it unique."""
    values = axes(key)
    parts = [f"{letter}{values[name]:.10g}" for name, letter in _LETTERS.items() if values[name] is not None]
    return "-".join([f"{position:03d}", *(parts or ["replay"])])


def name_of(key: PointKey) -> str:
    """What a whole point is called. Only a timed trace at one speed sets no axis."""
    return describe(key) or "trace replay"


def describe(key: PointKey) -> str:
    """A key in a few words, such as `c16 128→256 tp=2`. Empty if no axis is set."""
    words = [f"{key.rate:g}/s"] if key.rate is not None else []
    if key.concurrency is not None:
        words.append(f"c{key.concurrency}")
    if key.prompt_tokens is not None:
        words.append(f"{key.prompt_tokens}→{key.completion_tokens}")
    for name, value in named_axes(key).items():
        if name == "python":  # The environment's folder is enough to tell interpreters apart.
            value = str(value).removesuffix("/bin/python") or value
        words.append(str(value) if name == "variant" else f"{name}={value}")
    return " ".join(words)
