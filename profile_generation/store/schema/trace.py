"""A saved torch profiler trace."""

from __future__ import annotations

from msgspec import Struct


class Trace(Struct, kw_only=True):
    #: Relative to the repeat's folder.
    file: str
