"""GPUs, the cost of tokens, and the replicas that a rate needs."""

from __future__ import annotations

import math
from typing import Literal

from profile_generation.analysis.figures import estimated
from profile_generation.analysis.point_data import PointData
from profile_generation.store.schema.cost import Cost
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.run import Point
from profile_generation.store.schema.traffic import Steady

GpuSource = Literal["stated", "seen", "assumed", "unknown"]


def replicas(target_rate: float, rate: float) -> int:
    """The copies of an engine that serve `target_rate` between them, if each serves `rate`."""
    return max(math.ceil(round(target_rate / rate, 9)), 1)


def cost_per_million(gpu_hour_price: float, gpus: int, tok_per_s: float) -> float:
    return gpu_hour_price * gpus / 3600 / tok_per_s * 1e6


def gpus_of(point: Point, inputs: Inputs) -> tuple[int, GpuSource]:
    """The GPUs of one replica, and how that is known. A server whose GPUs are unknown counts as one."""
    if inputs.server_gpus:
        return inputs.server_gpus, "stated"
    if seen := len(point.memory.gpus) or len(point.engine.gpu_uuids or () if point.engine else ()):
        return seen, "seen"
    return (1, "unknown") if inputs.external_server else (inputs.asked_gpus, "assumed")


def sustained(point: Point) -> Steady | Metrics:
    """The rates that a point could keep up: the steady window's, as ramp and drain may be a quarter of it.
    If its sessions start together, they are the whole point's, since the window would omit one prefill."""
    traffic = point.traffic
    steady = traffic.steady if traffic and not traffic.opening_burst else None
    return steady if steady and steady.requests_per_s else point.metrics


def cost_of(point: Point, inputs: Inputs) -> Cost | None:
    output, m = sustained(point).output_tok_per_s, point.metrics
    if not (inputs.gpu_hour_price and point.status == "ok" and output and m.output_tokens):
        return None
    gpus, total = gpus_of(point, inputs)[0], output * (1 + (m.input_tokens or 0) / m.output_tokens)
    return Cost(
        gpus=gpus,
        output_tok_per_s=output,
        cost_per_million_output_tokens=cost_per_million(inputs.gpu_hour_price, gpus, output),
        cost_per_million_tokens=cost_per_million(inputs.gpu_hour_price, gpus, total),
    )


def price(point: Point, inputs: Inputs) -> None:
    """Set the point's cost. It reads no file, so a resumed point can take a new price."""
    point.cost = cost_of(point, inputs)
    point.sources.pop("cost", None)
    if inputs.gpu_hour_price and point.cost is None:
        why = "no token was counted" if point.status == "ok" else f"the point is {point.status}"
        point.sources["cost"] = f"absent: {why}"
    elif point.cost and estimated(point, "metrics.output_tok_per_s"):
        point.sources["cost"] = "estimated: the count of tokens is an estimate"


def annotate(point: Point, point_data: PointData) -> None:
    price(point, point_data.inputs)
