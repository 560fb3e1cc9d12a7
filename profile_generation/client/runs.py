"""Decodes a run of ordinary events at once. The middle of nearly every stream is one.

An ordinary event holds some text, perhaps a running count, and nothing else that a `Reply` reads. The types here
refuse any other, so the checks cost no Python.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Struct

from profile_generation.client.wire import Usage

_Text = Annotated[str, msgspec.Meta(min_length=1)]


class _Delta(Struct, gc=False):
    content: _Text


class _Choice(Struct, gc=False):
    text: str = ""
    delta: _Delta | None = None
    message: None = None
    finish_reason: None = None
    token_ids: None = None
    output_ids: None = None


class _Chunk(Struct, gc=False):
    choices: tuple[_Choice]
    usage: Usage | None = None
    timings: None = None
    metrics: None = None
    error: None = None


_decode = msgspec.json.Decoder(_Chunk).decode


def decode_run(events: Iterable[bytes]) -> tuple[str, list[Usage]] | None:
    """The events' text and the counts that came with them, or None unless all are ordinary."""
    try:
        chunks = list(map(_decode, events))
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    texts = [each.delta.content if each.delta else each.text for chunk in chunks for each in chunk.choices]
    return ("".join(texts), [chunk.usage for chunk in chunks if chunk.usage]) if all(texts) else None
