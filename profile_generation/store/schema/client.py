"""What the HTTP client knows of its own part in the figures."""

from __future__ import annotations

from msgspec import Struct


class Client(Struct, kw_only=True):
    clock: str | None = None
