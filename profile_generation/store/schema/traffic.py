"""Shapes of load, objectives and the answer of a capacity search."""

from __future__ import annotations

from msgspec import Struct


class Traffic(Struct, kw_only=True):
    offered_rate: float | None = None


class Objective(Struct, kw_only=True):
    #: A name in `Metrics`, such as "ttft_ms", and one in `Distribution`, such as "p99".
    metric: str
    statistic: str
    limit_ms: float
    value_ms: float | None = None
    met: bool = False


class Slo(Struct, kw_only=True):
    objectives: list[Objective]
    met: bool


class Capacity(Struct, kw_only=True):
    concurrency: int | None = None
    rate: float | None = None
