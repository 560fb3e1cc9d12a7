"""The options that an engine is loaded with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from profile_generation.plan.spec import PointSpec

#: lmdeploy wants two tokens to spare, and one release of its PyTorch engine a cache block as well.
SPARE_TOKENS = 2


def context_tokens(spec: PointSpec) -> int:
    """The context in which the point's longest request is sure to fit."""
    block = spec.settings.engine_option.get("block_size")
    block_tokens = block if isinstance(block, int) else spec.settings.cache_block_seq_len
    return spec.longest_request_tokens + block_tokens + SPARE_TOKENS


def engine_options(spec: PointSpec, specs: Sequence[PointSpec]) -> dict[str, Any]:
    """Unless the user sets them, batch size and context fit the largest of `specs`, so all rows describe one engine."""
    settings = spec.settings
    longest_tokens = max(map(context_tokens, specs))
    sessions = max(each.most_sessions for each in specs)
    if settings.command == "throughput" and settings.backend == "turbomind":
        sessions = -(-sessions // settings.dp)  # its batch size is per data-parallel rank
    sized = {
        "max_batch_size": sessions,
        "session_len": max(settings.session_len, longest_tokens),
    }
    return sized | settings.engine_flags() | settings.engine_option


def model_loads(specs: Sequence[PointSpec]) -> int:
    """If nothing fails."""
    settings = specs[0].settings
    workers = len({repr(spec.varied) for spec in specs}) if settings.reuse_engine else len(specs)
    return workers * settings.repeat + (len(specs) if settings.torch_trace else 0)
