"""The figures of a part of a point's requests. docs/report.md defines them."""

from __future__ import annotations

from msgspec import Struct

from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.traffic import Slo


class Group(Struct, kw_only=True):
    #: A value of the field, or a range of prompt lengths such as "129-256".
    name: str
    #: Its rates are over the whole point's time, so that those of all groups add up to the point's.
    metrics: Metrics
    slo: Slo | None = None
