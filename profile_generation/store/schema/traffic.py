"""Shapes of load, objectives and the answer of a capacity search. docs/files.md defines each."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct, field

from profile_generation.store.schema.latency import Distribution


class Steady(Struct, kw_only=True):
    """The window between ramp and drain. Times are summed over repeats."""

    ramp_s: float
    window_s: float
    drain_s: float
    output_tok_per_s: float
    requests_per_s: float
    ttft_ms: Distribution = field(default_factory=Distribution)
    itl_ms: Distribution = field(default_factory=Distribution)


class TurnFigures(Struct, kw_only=True):
    #: The turn's number, from 1.
    turn: int
    requests_ok: int
    requests_failed: int
    #: Means. The prompt includes the history.
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    ttft_ms: Distribution = field(default_factory=Distribution)
    tpot_ms: Distribution = field(default_factory=Distribution)
    e2e_ms: Distribution = field(default_factory=Distribution)


class ConversationFigures(Struct, kw_only=True):
    """Whole conversations, such as an agent's sessions."""

    #: Those that began, and those that ran to their end without a failed or cancelled turn.
    begun: int
    completed: int
    #: Over the completed: from the first request's start to the last one's end, and the part spent in requests.
    total_ms: Distribution = field(default_factory=Distribution)
    in_requests_ms: Distribution = field(default_factory=Distribution)


class Traffic(Struct, kw_only=True):
    #: Open loop, in conversations a second: as scheduled, and as completed.
    offered_rate: float | None = None
    achieved_rate: float | None = None
    #: The delay from the scheduled time to the send. Every latency includes it.
    send_delay_ms: Distribution | None = None
    queue_growing: bool | None = None
    #: Closed loop: whether the sessions started together.
    opening_burst: bool | None = None
    steady: Steady | None = None
    #: Shares of the prompt tokens.
    intended_hit_rate: float | None = None
    observed_hit_rate: float | None = None
    tokenized_in_request: bool | None = None
    turns: list[TurnFigures] = []
    conversations: ConversationFigures | None = None


class Objective(Struct, kw_only=True):
    #: A name in `Metrics`, such as "ttft_ms", and "mean", "max" or a percentile, such as "p99".
    metric: str
    statistic: str
    limit_ms: float
    value_ms: float | None = None
    met: bool = False
    samples: int = 0

    def __str__(self) -> str:
        return f"{self.metric.removesuffix('_ms')}.{self.statistic}<={self.limit_ms:.12g}ms"


class Slo(Struct, kw_only=True):
    objectives: list[Objective]
    #: Every objective is met and no request failed.
    met: bool
    #: The share of requests that are each within all limits, and the rates of those alone.
    attainment: float | None = None
    goodput_requests_per_s: float | None = None
    goodput_tok_per_s: float | None = None


class Capacity(Struct, kw_only=True):
    """The answer for one variant and shape. With `--repeat` it is that of the median search, or the one below."""

    varied: dict[str, Any] = {}
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    image_size: str | None = None
    concurrency: int | None = None
    rate: float | None = None
    #: The answer for a timed trace. `rate` is then its mean rate at that speed.
    replay_speed: float | None = None
    #: "upper_bound": the highest load allowed still passes. "none": the lowest fails.
    outcome: Literal["found", "upper_bound", "none", "unfinished"] = "unfinished"
    #: The ids of the point that confirmed the answer, and of the nearest that missed.
    point: str | None = None
    missed_point: str | None = None
    #: Why that one missed: an objective, "queue_growing", "failed_requests" or its status.
    binding: str | None = None
    #: The warnings of those two probes that other programs held them up, so that the engine may well do more.
    disturbed_by: list[str] = []
    cost_per_million_output_tokens: float | None = None
    cost_per_million_tokens: float | None = None
    #: The GPUs of one replica, which the cost counts.
    gpus: int | None = None
    gpus_source: Literal["stated", "seen", "assumed", "unknown"] | None = None
    #: The copies of the engine that `--target-rate` needs.
    replicas: int | None = None
    #: Why the engine did not load. The outcome is then "none".
    load_error: str | None = None
    #: A load well above the answer, in the answer's unit, by which two probes had missed. None if unchecked.
    ceiling: float | None = None
    #: It is higher than every other variant of its shape, by more than the noise.
    winner: bool = False
    #: The ids of the search's points. Empty in a run of release 0.1.0, where they are all of the run's.
    probes: list[str] = []
    #: With `--repeat`, the answer of each search.
    repeats: list[Capacity] = []


def answered_load(capacity: Capacity) -> float:
    """The answer as one number: sessions, or arrivals a second. 0 where there is none."""
    return capacity.concurrency or capacity.rate or 0
