"""Why a point was slow."""

from __future__ import annotations

from msgspec import Struct


class Explanation(Struct, kw_only=True):
    stall_ms: float | None = None
