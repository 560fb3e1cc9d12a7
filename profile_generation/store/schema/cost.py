"""What a point's tokens cost, in the currency of `--gpu-hour-price`."""

from __future__ import annotations

from msgspec import Struct


class Cost(Struct, kw_only=True):
    #: The GPUs that are paid for, and the throughput that their price is spread over.
    gpus: int
    output_tok_per_s: float
    cost_per_million_output_tokens: float
    #: Prompt tokens count too.
    cost_per_million_tokens: float
