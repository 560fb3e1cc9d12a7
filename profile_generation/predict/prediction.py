"""A load's predicted figures, each with its band or the reason for its absence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

#: "prompt_length": the run cannot tell what prompts of that length cost. "output_length": nor what decoding
#: costs at that context. "batching": all measured batches had one size. "no_sample": as when measured, one
#: token has no gaps. "too_large": a request is larger than the cache.
Reason = Literal["prompt_length", "output_length", "batching", "no_sample", "too_large"]


@dataclass(frozen=True)
class Estimate:
    """`low` to `high` should hold nine in ten measurements of the point."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Prediction:
    #: Each figure that was asked for is in one of these two.
    figures: dict[str, Estimate]
    absent: dict[str, Reason]
    #: By what factor the load lies outside all measured ones, for each of "in_flight", "prompt_tokens" and
    #: "context_tokens" (of one request) in which it does. Under 1 where it lies below them.
    beyond: dict[str, float]
    #: Those of "max_sequences" and "cache_size" that are unknown, while the load goes past all that was measured.
    assumed_absent: tuple[str, ...] = ()
    #: Those of the same two that keep requests waiting.
    limits_reached: tuple[str, ...] = ()
    queue_growing: bool = False
    #: Its prompts come during others' replies, which the run never showed.
    overlap_unseen: bool = False
    #: The mean number of requests in flight, and how long the point would take to measure.
    in_flight: float | None = None
    duration_s: float | None = None

    @property
    def extrapolated(self) -> bool:
        return bool(self.beyond) or self.overlap_unseen
