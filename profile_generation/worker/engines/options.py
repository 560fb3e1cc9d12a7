"""What the transformers and simulated engines take, known without importing either."""

from __future__ import annotations

import math
from typing import Any, Mapping

#: The simulated engine's own options, with their defaults.
SIMULATED_DEFAULTS: dict[str, float] = {
    "prefill_ms": 20,
    "prefill_ms_per_token": 0,
    "step_ms": 10,
    "step_ms_per_request": 0,
    "tokens_per_chunk": 1,
    "load_s": 0,
    "threads": False,
}
SIMULATED_OPTIONS = frozenset({*SIMULATED_DEFAULTS, "max_batch_size", "session_len"})

TRANSFORMERS_OPTIONS = frozenset(
    {
        "max_batch_size",
        "session_len",
        "dtype",
        "device",
        "trust_remote_code",
        "enable_prefix_caching",
        "cache_block_seq_len",
        "cache_max_entry_count",
    }
)


def transformers_pool_tokens(
    options: Mapping[str, Any], kv_bytes_per_token: float | None = None, free_bytes: float | None = None
) -> int:
    """The tokens that the transformers engine's KV pool holds, given the memory free after the weights."""
    block = options.get("cache_block_seq_len", 64)
    blocks = math.ceil(1.25 * options["max_batch_size"] * math.ceil(options["session_len"] / block))
    return int(blocks * block)
