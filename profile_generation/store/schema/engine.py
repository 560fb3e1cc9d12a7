"""What the engine says of itself and of its requests."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class EngineInfo(Struct, kw_only=True):
    name: str
    version: str | None = None
    #: As the engine resolved them.
    settings: dict[str, Any] = {}
    gpu_uuids: list[str] | None = None
    context_limit: int | None = None
    vocab_size: int | None = None
    simulated: bool = False
    tokenizes: bool = False
    #: The worker's interpreter, its kind of sessions and what it changed in the process.
    process: dict[str, Any] = {}


class EngineFacts(Struct, kw_only=True):
    cached_tokens: int | None = None
