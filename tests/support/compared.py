"""Runs with figures that the test chooses, and a seeded simulation of comparing them."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from profile_generation.analysis.compare.compared_run import ComparedRun
from profile_generation.analysis.compare.comparison import compare, compare_variants
from profile_generation.analysis.compare.gates import parse_gates
from profile_generation.analysis.compare.variants import split
from profile_generation.store.folder import save_run
from profile_generation.store.schema.latency import Distribution, Metrics
from profile_generation.store.schema.memory import Memory
from profile_generation.store.schema.run import Point, Repeat, Run
from profile_generation.workload.points import in_pass_order

STEADY = (100, 100.1, 99.9, 100.05, 99.95)


def repeat(index, rate=100.0, ttft=50.0, tpot=10.0, tail=20.0, peak_bytes=None):
    metrics = Metrics(
        output_tok_per_s=rate,
        ttft_ms=Distribution(count=10, mean=ttft, p50=ttft, p99=2 * ttft),
        tpot_ms=Distribution(count=10, p50=tpot),
        itl_ms=Distribution(count=1270, p50=tpot, p99=tail),
        e2e_ms=Distribution(count=10, p50=ttft + 127 * tpot),
        requests_ok=10,
        input_tokens=1280,
        output_tokens=1280,
    )
    return Repeat(index=index, status="ok", metrics=metrics, memory=Memory(gpu_peak_bytes=peak_bytes))


def point(concurrency=1, *, repeats=None, **figures):
    """`figures` holds a value for each repeat, by the keywords of `repeat`."""
    figures = figures or {"rate": STEADY}
    if repeats is None:
        repeats = [repeat(n, **dict(zip(figures, each))) for n, each in enumerate(zip(*figures.values()))]
    return Point(
        id=f"c{concurrency}",
        concurrency=concurrency,
        prompt_tokens=128,
        completion_tokens=128,
        backend="pytorch",
        status="ok",
        metrics=repeats[0].metrics,
        memory=repeats[0].memory,
        repeats=repeats,
    )


def scaled(factor):
    return [value * factor for value in STEADY]


def run_of(*points, **settings):
    return Run(points=list(points), settings={"top_k": 1, "enable_prefix_caching": False, **settings})


def saved(folder, run):
    folder.mkdir()
    run.path = str(folder)
    save_run(run)
    return folder


def compared(a, b, *gates):
    return compare(ComparedRun("a", a), ComparedRun("b", b), parse_gates(gates))


def variants_of(key, points_by_value):
    """One run, in which `key` has each value at that value's points."""
    points = [
        replace(each, id=f"{each.id}-{value}-{n}", varied=each.varied | {key: value})
        for value, points in points_by_value.items()
        for n, each in enumerate(points)
    ]
    return run_of(*points)


def compared_by(run, key, *gates, baseline=None):
    whole = ComparedRun("run", run)
    return compare_variants(whole, split(whole, key, baseline), parse_gates(gates))


@dataclass(frozen=True)
class Rates:
    """Shares of the trials."""

    gate_failed: float
    gate_undecided: float
    any_verdict: float


def simulate(trials, gates=(), *, slow_points=0, slow_metrics=4, repeats=5, by=False, drift=0.0, trend=0.0):
    """Compare two sides of 20 points whose figures carry 1% of independent normal noise. Seeded.

    In B, the first `slow_metrics` figures of the first `slow_points` points take 5% longer. With `by` the sides are
    variants of one run. Each pass has a speed of its own, whose deviation is `drift`. The machine also slows
    steadily, by `trend` a pass, and the variants take turns to go first, half a pass before the other.
    """
    rng = np.random.default_rng(0)
    passes = np.arange(repeats)
    lags = np.array([in_pass_order([0, 0.5], each) for each in passes])

    def measured(slow, speeds, lag):
        times = 1 + 0.01 * rng.standard_normal((20, repeats, 4))
        times *= (speeds * (1 + trend) ** (passes + lag))[:, None]
        times[:slow, :, :slow_metrics] *= 1.05
        figures = [[(100 / a, 50 * b, 10 * c, 20 * d) for a, b, c, d in each] for each in times.tolist()]
        each_point = [[repeat(n, *values) for n, values in enumerate(each)] for each in figures]
        return [point(n + 1, repeats=each) for n, each in enumerate(each_point)]

    outcomes = []
    for _ in range(trials):
        speeds = np.exp(drift * rng.standard_normal(repeats)) if drift else 1
        a, b = measured(0, speeds, lags[:, 0]), measured(slow_points, speeds, lags[:, 1])
        if by:
            found = compared_by(variants_of("side", {"a": a, "b": b}), "side", *gates)
        else:
            found = compared(run_of(*a), run_of(*b), *gates)
        verdicts = {change.verdict for pair in found.points for change in pair.changes}
        outcomes.append(
            (found.gate == "failed", found.gate == "undecided", bool(verdicts & {"better", "worse"}))
        )
    return Rates(*np.mean(outcomes, axis=0).tolist())
