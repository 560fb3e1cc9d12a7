"""Why a point was slow."""

from __future__ import annotations

from msgspec import Struct

from profile_generation.store.schema.first_token import FirstTokenSplits


class Stalls(Struct, kw_only=True):
    """Slow gaps between chunks. Times are summed over sessions; causes are inferred from overlap."""

    count: int = 0
    #: The median gap, of the median repeat. A slow gap loses the time by which it exceeds this.
    typical_gap_ms: float = 0.0
    lost_ms: float = 0.0
    #: `lost_ms` ÷ the time from first to last token.
    share_of_decode: float = 0.0
    #: `lost_ms`, split. None: nothing was recorded that could show this cause.
    lost_ms_by_cause: dict[str, float | None] = {}
    #: Why each cause that is None could not be observed.
    unobserved: dict[str, str] = {}


class Efficiency(Struct, kw_only=True):
    """Memory traffic while decoding runs without a stall, from the model's size and the step rate."""

    step_ms: float = 0.0
    weights_bytes_per_step: float = 0.0
    kv_bytes_per_step: float = 0.0
    bandwidth_bytes_per_s: float = 0.0
    #: A share of the peak of the GPUs in use.
    bandwidth_share: float = 0.0


class LoopLag(Struct, kw_only=True):
    """The longest block of the worker's event loop, and the share of the time that blocks took."""

    max_ms: float
    share: float


class Explanation(Struct, kw_only=True):
    stalls: Stalls | None = None
    efficiency: Efficiency | None = None
    first_token: FirstTokenSplits | None = None
    loop_lag: LoopLag | None = None
