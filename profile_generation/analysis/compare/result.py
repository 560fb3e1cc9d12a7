"""The outcome of a comparison. Its field names are those of `compare --json`, and public."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from profile_generation.store.schema.traffic import Capacity
from profile_generation.workload.key import PointKey

Verdict = Literal["better", "worse", "no detectable change", "too little data"]
Outcome = Literal["passed", "failed", "undecided"]
Sample = Literal["repeat", "round"]


class Difference(Struct, kw_only=True):
    what: str
    a: str
    b: str
    #: Positions in `Comparison.points`.
    points: list[int] = []


class Estimate(Struct, kw_only=True):
    #: The mean over the samples.
    value: float | None = None
    samples: int = 0
    sample: Sample | None = None
    #: A percentile with not one whole value beyond it in each sample.
    thin: bool = False
    #: The run calls this figure an estimate, and its `sources` say why.
    estimated: bool = False


class Change(Struct, kw_only=True):
    metric: str
    unit: str
    a: Estimate
    b: Estimate
    #: B ÷ A, and its 95% interval.
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    #: B − A in `unit`, and its 95% interval.
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None
    #: Each repeat of B was set against the repeat of A from the same pass over the grid.
    paired: bool = False
    #: The share by which both grew from pass to pass, where they did so steadily. Pairs cannot cancel that.
    trend: float | None = None
    #: Corrected for the number of comparisons.
    p_value: float | None = None
    verdict: Verdict = "too little data"
    #: Why there is too little data.
    reason: str | None = None
    #: The share by which a gate lets it get worse.
    threshold: float | None = None
    gate: Outcome | None = None


class Pair(PointKey, Struct, kw_only=True):
    """A point of A and its match in B. Either may be missing. Under `--by`, `varied` is B's."""

    a_status: str
    b_status: str
    equal_tokens: bool = True
    #: Under `host_busy`, the share of the measured time that other programs took.
    a_lost_to_host: float = 0
    b_lost_to_host: float = 0
    changes: list[Change] = []
    #: Set where the gate turns on the point itself: it was lost, or its token counts differ.
    gate: Outcome | None = None


class Answers(Struct, kw_only=True):
    """The capacity of one variant and shape in A and in B. Either may be missing."""

    prompt_tokens: int | None
    completion_tokens: int | None
    image_size: str | None
    varied: dict[str, Any]
    a: Capacity | None
    b: Capacity | None
    #: None unless both searches have an answer.
    change: Change | None = None
    gate: Outcome | None = None


class Comparison(Struct, kw_only=True):
    format_version: int = 1
    a: str
    b: str
    #: The key of `--by`, and its value in A.
    by: str | None = None
    baseline: Any = None
    simulated: bool
    unfair: list[Difference]
    #: What else differs, which may be the change under test.
    other_differences: list[Difference]
    points: list[Pair]
    #: Filled where both sides are capacity searches.
    capacities: list[Answers] = []
    gate: Outcome | None = None
    #: Files that could not be read.
    damaged: list[str] = []
