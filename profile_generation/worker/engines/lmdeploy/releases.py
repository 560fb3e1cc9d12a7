"""How lmdeploy's behaviour differs between releases. `flags` holds the same for its settings."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Tuple

Release = Tuple[int, ...]
BACKENDS = ("turbomind", "pytorch")
OLDEST: Release = (0, 2, 0)
NEWEST: Release = (0, 18, 0)


@dataclasses.dataclass(frozen=True)
class Rules:
    """The defaults describe the oldest release."""

    #: What a yield is: "tuple" and "cumulative" repeat all tokens so far, "incremental" holds the new ones.
    output: str = "tuple"
    #: `stream_infer` streams properly from a thread for each session. Otherwise one event loop is used.
    threads: bool = True
    #: A session keeps its cache blocks, and goes on generating, until the caller ends it.
    caller_ends_session: bool = False
    #: A prompt beyond the context gets its own status, and not a hang or a made-up token.
    refuses_long_prompts: bool = False
    generation_config: str = "EngineGenerationConfig"
    #: It runs a model's own Python code whether or not it is allowed to.
    always_runs_remote_code: bool = True
    #: It writes a torch trace when the LMDEPLOY_PROFILE_* variables say so.
    profiler_hooks: bool = False
    #: The block counts of `get_schedule_metrics()` describe the KV pool.
    counts_blocks: bool = False
    #: It fills in `cached_tokens`, which otherwise is absent or always 0.
    counts_cached_tokens: bool = False
    #: It sleeps this long before it delivers each step's tokens.
    delivery_delay_ms: int = 0


#: From which release on, on which engines, what changes.
_CHANGES: tuple[tuple[Release, tuple[str, ...], dict[str, Any]], ...] = (
    ((0, 2, 0), ("pytorch",), {"caller_ends_session": True, "delivery_delay_ms": 20}),
    ((0, 2, 5), ("pytorch",), {"threads": False, "delivery_delay_ms": 0}),
    ((0, 4, 0), BACKENDS, {"output": "cumulative"}),
    ((0, 5, 0), ("pytorch",), {"refuses_long_prompts": True}),
    ((0, 6, 0), BACKENDS, {"generation_config": "GenerationConfig"}),
    ((0, 7, 0), ("turbomind",), {"threads": False}),
    ((0, 9, 0), ("pytorch",), {"profiler_hooks": True}),
    ((0, 10, 0), ("turbomind",), {"counts_blocks": True, "refuses_long_prompts": True}),
    ((0, 10, 2), BACKENDS, {"output": "incremental"}),
    ((0, 13, 0), BACKENDS, {"always_runs_remote_code": False}),
    ((0, 14, 0), ("pytorch",), {"counts_cached_tokens": True}),
    ((0, 15, 0), ("pytorch",), {"caller_ends_session": False}),
    ((0, 15, 0), ("turbomind",), {"counts_blocks": False, "counts_cached_tokens": True}),
)


def parse_release(version: str) -> Release:
    """`0.7.0.post2` counts as its first three numbers, and a version without any as newer than all."""
    found = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", version.strip())
    return tuple(int(part or 0) for part in found.groups()) if found else (NEWEST[0] + 1, 0, 0)


def release_name(release: Release) -> str:
    return ".".join(map(str, release))


def rules_for(backend: str, release: Release) -> Rules:
    rules = Rules()
    for since, backends, changes in _CHANGES:
        if release >= since and backend in backends:
            rules = dataclasses.replace(rules, **changes)
    return rules


def first_release_with(backend: str, rule: str) -> Release:
    return next(since for since, backends, changes in _CHANGES if backend in backends and changes.get(rule))
