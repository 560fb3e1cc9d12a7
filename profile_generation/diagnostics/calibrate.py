"""Measures the reference server with the real worker, and compares our figures with its own."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from profile_generation.analysis.latency import SAMPLES, metrics
from profile_generation.diagnostics.reference import engine as reference_engine
from profile_generation.diagnostics.reference.replies import MODEL, Schedule
from profile_generation.diagnostics.reference.truth import Reference, reference
from profile_generation.protocol.messages import LoadEngine
from profile_generation.protocol.plan import Conversation, Plan, Prompt, Turn
from profile_generation.report.table import ABSENT, Table, figure
from profile_generation.settings.settings import make_settings
from profile_generation.store.recording import Recording, from_result
from profile_generation.store.schema.latency import Metrics
from profile_generation.supervise.failures import WorkerFailed
from profile_generation.supervise.server import client_options
from profile_generation.supervise.worker_process import WorkerProcess

LADDER = (8, 64, 256, 512, *(1024 << n for n in range(7)))
ROUNDS = 3
TOKENS = 32
#: Below this share of the scheduled tokens a second, the step was not the load that it names.
LEAST_DELIVERED = 0.9
#: The ladder ends after this many untrusted steps, since a single one may be another program's doing.
PROBLEMS_IN_A_ROW = 2
_PROMPT_IDS = range(100, 116)
_STALL_TIMEOUT_S = 30
_TITLES = {"http": "over HTTP", "threads": "in-process, on threads", "tasks": "in-process, on tasks"}
#: With one token a chunk, `chunk_gap_ms` is `itl_ms`.
_SHOWN = ("ttft", "itl", "tpot", "e2e")


@dataclass(frozen=True)
class Step:
    """One load of the ladder, with our figures and the reference's."""

    streams: int
    #: Why its figures cannot be trusted; None if they can.
    problem: str | None
    #: Both are None if it did not run to its end.
    measured: Metrics | None = None
    true: Metrics | None = None
    delivered: float | None = None
    #: Ours minus the truth, by names such as "ttft_ms.p99".
    errors: dict[str, float] = field(default_factory=dict)


class Calibration(contextlib.ExitStack):
    """A worker that measures the reference server over HTTP, on threads or on tasks."""

    def __init__(self, mode: str, server: Reference) -> None:
        super().__init__()
        self._server = server
        raw = {"model": MODEL, "stall_timeout": _STALL_TIMEOUT_S}
        self._settings = make_settings("sweep", raw)
        if mode == "http":
            self.load = LoadEngine("openai", MODEL, client_options(self._settings, server.url))
        else:
            self.load = LoadEngine(f"{reference_engine.__name__}:{mode.title()}", str(server.port), {})
        self.load.stall_timeout_s = _STALL_TIMEOUT_S

    def __enter__(self) -> Calibration:
        with contextlib.ExitStack() as opening:
            log_path = Path(opening.enter_context(tempfile.TemporaryDirectory())) / "engine.log"
            self._worker = WorkerProcess(self.load, self._settings, log_path)
            opening.callback(self._worker.close)
            self._worker.start()
            self.push(opening.pop_all())
        return self

    def measure(self, streams: int, tokens: int) -> tuple[Recording, Recording]:
        """Our recording and the server's, after a short warm-up round."""
        self._run(streams, 1, 2)
        return self._run(streams, ROUNDS, tokens), self._server.truth(streams * ROUNDS)

    def _run(self, streams: int, rounds: int, tokens: int) -> Recording:
        conversations = [Conversation([Turn(Prompt(_PROMPT_IDS), tokens)]) for _ in range(streams * rounds)]
        result = self._worker.run(Plan(conversations, streams))
        failed = next((request for request in result.requests if request.error), None)
        if failed:
            raise WorkerFailed("failed", failed.error)
        return from_result(result)


def run_ladder(mode: str, most_streams: int, gap_ms: float, tolerance: float) -> Iterator[Step]:
    """Raises the load up to `most_streams`, a failure or lasting problems. Yields at least one step."""
    ladder = [*(streams for streams in LADDER if streams < most_streams), most_streams]
    streams, problems = ladder[0], 0
    try:
        with reference(Schedule(gap_ms=gap_ms)) as server, Calibration(mode, server) as calibration:
            for streams in ladder:
                measured, truth = calibration.measure(streams, TOKENS)
                ideal = server.ideal_tok_per_s(streams, TOKENS)
                step = judge(streams, metrics([measured]), metrics([truth]), ideal, tolerance)
                yield step
                problems = problems + 1 if step.problem else 0
                if problems == PROBLEMS_IN_A_ROW:
                    return
    except (WorkerFailed, OSError) as error:
        yield Step(streams, f"did not run: {error}")


def judge(streams: int, measured: Metrics, true: Metrics, ideal_tok_per_s: float, tolerance: float) -> Step:
    pairs = {"output_tok_per_s": (measured.output_tok_per_s, true.output_tok_per_s)}
    for metric in SAMPLES:
        ours, theirs = getattr(measured, metric), getattr(true, metric)
        pairs |= {f"{metric}.p50": (ours.p50, theirs.p50), f"{metric}.p99": (ours.p99, theirs.p99)}
    errors, shares = {}, {}
    for name, (our_value, true_value) in pairs.items():
        if our_value is not None and true_value:
            errors[name] = our_value - true_value
            shares[name] = abs(errors[name]) / true_value
    delivered = (true.output_tok_per_s or 0) / ideal_tok_per_s
    problem = None
    if absent := [name for name in pairs if name not in errors]:
        problem = f"{absent[0]} is absent"
    elif shares[worst := max(shares, key=shares.__getitem__)] > tolerance:
        problem = f"{worst} is off by {shares[worst]:.1%}"
    elif delivered < LEAST_DELIVERED:
        problem = f"only {delivered:.0%} of the load was delivered"
    return Step(streams, problem, measured, true, delivered, errors)


def table(mode: str, steps: list[Step], gap_ms: float, tolerance: float) -> Table:
    headers = [
        "streams",
        "tok/s",
        *(f"{name} ms\np50 / p99" for name in _SHOWN),
        "tok/s\nerror",
        "load",
        "trusted",
    ]
    notes = [
        f"Errors are our figure minus the reference's own. Trusted: each within {tolerance * 100:g}%, "
        f"with {LEAST_DELIVERED:.0%} of the load delivered. The reference shares this machine's cores."
    ]
    notes += [f"At {step.streams:,} streams: {step.problem.rstrip('.')}." for step in steps if step.problem]
    title = f"Our error {_TITLES[mode]}, at {gap_ms:g} ms a token (simulated load)"
    return Table(title, headers, [_row(step) for step in steps], notes)


def verdict(steps: list[Step]) -> str:
    best = next((step for step in reversed(steps) if step.problem is None), None)
    if best is None or best.true is None:
        return "No load could be trusted. If other programs were busy, run it again when they are not."
    more = " The ceiling may be higher: raise --max-concurrency." if best is steps[-1] else ""
    rate = figure(best.true.output_tok_per_s)
    return f"Highest trusted load: {best.streams:,} streams, {rate} tokens/s.{more}"


def _row(step: Step) -> list[str]:
    def error(name: str) -> str:
        value = step.errors.get(name)
        return ABSENT if value is None else f"{value:+.{3 if abs(value) < 1 else 1}f}"

    rate, rate_error = step.true and step.true.output_tok_per_s, step.errors.get("output_tok_per_s")
    return [
        f"{step.streams:,}",
        figure(rate or None),
        *(f"{error(name + '_ms.p50')} / {error(name + '_ms.p99')}" for name in _SHOWN),
        f"{rate_error / rate:+.2%}" if rate and rate_error is not None else ABSENT,
        ABSENT if step.delivered is None else f"{step.delivered:.1%}",
        "no" if step.problem else "yes",
    ]
