"""Flags that say which points are measured."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from profile_generation.settings.option import option
from profile_generation.settings.values import integer, key_name, many, number, pairs, path, switch, text

#: On one machine. With --client-nodes, a point may have as many on each node.
MAX_SESSIONS = 65_536
MAX_CLIENT_NODES = 1024
MAX_POINTS = 10_000
#: Points × repeats. Each is a process, and an entry of run.json.
MAX_JOBS = 100_000
MAX_REQUEST_TOKENS = 16 << 20
_LENGTHS = many(integer(1, MAX_REQUEST_TOKENS))
_SHAPED = ("sweep", "capacity")


def _variants(raw: object) -> dict[str, dict[str, Any]]:
    if isinstance(raw, list) and all(isinstance(item, Mapping) and "name" in item for item in raw):
        named = {str(item["name"]): {k: v for k, v in item.items() if k != "name"} for item in raw}
        if len(named) < len(raw):
            raise ValueError("a different name for each variant")
        raw = named
    if not isinstance(raw, Mapping) or not all(isinstance(v, Mapping | None) for v in raw.values()):
        raise ValueError("names, each with its settings, such as {int8: {quant-policy: 8}}")
    return {str(name): {key_name(k): v for k, v in (item or {}).items()} for name, item in raw.items()}


@dataclass(frozen=True, kw_only=True)
class GridOptions:
    model: str = option(
        "", text, "a model folder or hub name; with --url, the server's model", "MODEL", shape="positional"
    )
    concurrency: tuple[int, ...] = option(
        (1, 16, 32, 64),
        many(integer(1, MAX_SESSIONS * MAX_CLIENT_NODES)),
        "sessions, each with one request in flight; with --rate, a cap, if you set it",
        "N",
        shape="list",
        aliases=("-c",),
        commands=("sweep", "throughput"),
        defaults={"throughput": (256,)},
    )
    prompt_tokens: tuple[int, ...] = option(
        (1, 128, 128, 2048, 2048),
        _LENGTHS,
        "prompt lengths; they pair by position with -ct",
        "N",
        shape="list",
        aliases=("-pt",),
        commands=_SHAPED,
        defaults={"capacity": (128,)},
    )
    completion_tokens: tuple[int, ...] = option(
        (128, 128, 2048, 128, 2048),
        _LENGTHS,
        "output lengths",
        "N",
        shape="list",
        aliases=("-ct",),
        commands=_SHAPED,
        defaults={"capacity": (128,)},
    )
    test_round: int = option(
        3,
        integer(1, 1_000_000),
        "requests that each session sends in turn",
        "N",
        aliases=("-tr",),
        commands=_SHAPED,
    )
    warmup_round: int = option(
        1,
        integer(0, 1_000_000),
        "unmeasured rounds that come first",
        "N",
        aliases=("-w",),
        defaults={"throughput": 0},
    )
    repeat: int = option(
        1,
        integer(1, 1000),
        "measure N times, for error bars; each point or search gets fresh processes, interleaved",
        "N",
    )
    seed: int | None = option(
        None,
        integer(0, 2**63 - 1),
        "for prompts and arrivals (default: 0; against a server, a fresh one)",
        "N",
        defaults={"throughput": 0},
    )
    vary: dict[str, Any] = option(
        {},
        pairs(str),
        "try each value of a setting: an engine flag or option, backend or python; repeatable",
        "KEY=A,B",
        shape="repeated",
    )
    variants: dict[str, dict[str, Any]] = option(
        {}, _variants, "named sets of engine settings", shape="config_only"
    )
    tokenizer: str | None = option(None, path, "a tokenizer's folder or hub name, if not MODEL's", "NAME")
    allow_short_output: bool = option(False, switch, "accept requests that end early, at their real lengths")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    top_k: int = option(1, integer(0), "sample from the K likeliest tokens; 1 is greedy", "K")
    top_p: float = option(0.8, number(0, 1), "nucleus sampling's share", "P")
    temperature: float = option(0.8, number(), "sampling temperature", "T", aliases=("-temp",))
