"""Sends a load to the simulated engine, as the drivers would, and takes the figures of what comes back."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from profile_generation.analysis.backlog import backlog
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.predict.load import Lengths, Load
from profile_generation.predict.model import Engine
from profile_generation.predict.outcome import GAP_QUANTILES, Outcome, overlaps, rates_of
from profile_generation.predict.scheduler import Request, SimulatedEngine
from profile_generation.protocol.recorder import OK
from profile_generation.store.recording import Floats, Ints, Mask, Recording

_DRAWN_AT_ONCE = 256


def simulate(engine: Engine, load: Load, seed: int = 0, counted: Mask | None = None) -> Outcome:
    """One run of the load. Requests that are not `counted` take their share of the engine, and enter no figure."""
    random = np.random.default_rng(seed)
    simulated, sender = SimulatedEngine(engine), _Sender(engine, load, random)
    arriving, waiting = sender.arriving, simulated.waiting
    while arriving or not simulated.idle:
        if simulated.idle:
            simulated.planned_ms = simulated.now_ms = max(simulated.now_ms, arriving[0][0])
        while arriving and arriving[0][0] <= simulated.planned_ms:
            waiting.append(heapq.heappop(arriving)[2])
        for request in simulated.advance(arriving[0][0] if arriving else math.inf):
            sender.send(request.last_ms + engine.turnaround_ms)
    return _outcome(engine, load, simulated, sender, counted)


class _Sender:
    """Each free session takes the next request, which in an open loop waits for its scheduled time."""

    def __init__(self, engine: Engine, load: Load, random: np.random.Generator) -> None:
        self._engine, self._most = engine, load.most_requests or math.inf
        self._until_ms = math.inf if load.open_loop or load.duration_s is None else load.duration_s * 1e3
        self._schedule_ms = deque((_starts_s(load, random) * 1e3).tolist())
        self._shapes = _shapes(engine, load, random)
        self._queued_ms = -math.inf
        #: A heap of the requests on their way to the engine.
        self.arriving: list[tuple[float, int, Request]] = []
        self.sent: list[Request] = []
        #: For each request sent: its prompt and output tokens.
        self.tokens: list[tuple[int, int]] = []
        sessions = int(min(load.concurrency or self._most, self._most))
        for session in range(sessions):
            self.send(load.stagger_s * 1e3 * session / sessions)

    def send(self, free_ms: float) -> None:
        if len(self.sent) >= self._most or free_ms > self._until_ms:
            return
        engine = self._engine
        start_ms = self._schedule_ms.popleft() if self._schedule_ms else free_ms
        queued_ms = max(start_ms, free_ms) + engine.costs.request
        # A staggered start is sent out of order, and must not hold up the requests before it.
        if self._queued_ms - queued_ms < engine.intake_ms * len(self.arriving):
            queued_ms = max(queued_ms, self._queued_ms + engine.intake_ms)
        self._queued_ms = queued_ms
        prompt, output, cached, steps, first_held = next(self._shapes)
        request = Request(start_ms, queued_ms, prompt, max(prompt - cached, 1), steps, bool(first_held))
        heapq.heappush(self.arriving, (queued_ms, len(self.sent), request))
        self.sent.append(request)
        self.tokens.append((prompt, output))


def _starts_s(load: Load, random: np.random.Generator) -> Floats:
    """As in a measured point, the gaps are scaled so that even a short run offers the exact rate."""
    if load.rate is None:
        return np.empty(0) if load.starts_s is None else load.starts_s - load.starts_s[0]
    count = load.most_requests or 1
    if math.isinf(load.burstiness) or count < 3:
        return np.arange(count) / load.rate
    times = np.cumsum(random.gamma(load.burstiness, size=count - 1) + np.finfo(float).tiny)
    return np.concatenate([[0.0], times / times[-1] * (count - 1) / load.rate])


def _shapes(engine: Engine, load: Load, random: np.random.Generator) -> Iterator[list[int]]:
    """Without end: a request's prompt, output and cached tokens, its steps, and whether its first is held."""
    lengths, first = load.lengths, 0
    while True:
        if load.in_order or load.starts_s is not None:
            part: Lengths = lengths.take(np.arange(first, first + _DRAWN_AT_ONCE) % len(lengths))
        else:
            part = lengths.take(random.integers(len(lengths), size=_DRAWN_AT_ONCE))
        first += _DRAWN_AT_ONCE
        held = random.random(len(part)) < engine.first_held_share
        columns = (
            part.prompt_tokens,
            part.output_tokens,
            np.zeros(len(part), int) if part.cached_tokens is None else part.cached_tokens,
            1 + np.ceil((part.output_tokens - 1) / engine.scheduler.tokens_per_step).astype(int),
            held if part.first_held is None else part.first_held,
        )
        yield from np.column_stack(columns).tolist()


def _outcome(
    engine: Engine, load: Load, simulated: SimulatedEngine, sender: _Sender, counted: Mask | None
) -> Outcome:
    rows = np.array([(r.start_ms, r.first_ms, r.last_ms, r.first_held) for r in sender.sent])
    rows = np.column_stack([rows, sender.tokens])
    start, first, last, held, prompt, output = (rows if counted is None else rows[counted]).T
    later_tokens = output - 1 - held
    gaps = _quantiles(simulated.gaps)
    samples = {
        "ttft": first - start,
        "tpot": (last - first)[later_tokens > 0] / later_tokens[later_tokens > 0],
        "e2e": last - start,
        "chunk_gap": gaps,
        "itl": gaps / engine.scheduler.tokens_per_step,
    }
    duration_s = float(last.max() - start.min()) / 1e3
    start_ns, first_ns, last_ns = ((each * NS_PER_MS).astype(np.int64) for each in (start, first, last))
    queue = backlog(_first_tokens(start_ns, first_ns, last_ns)) if load.open_loop else None
    return Outcome(
        samples,
        rates_of(len(start), int(prompt.sum()), int(output.sum()), duration_s),
        duration_s,
        in_flight=float(samples["e2e"].sum()) / 1e3 / duration_s,
        overlapping=float(overlaps(first_ns, last_ns, output.astype(np.int64)).mean()),
        peaks=dict(simulated.peaks),
        limits_reached=frozenset(simulated.limits_reached),
        queue_growing=bool(queue and queue.growing),
        effort=simulated.effort,
    )


def _first_tokens(start: Ints, first: Ints, last: Ints) -> Recording:
    """The requests as a recording of their first chunks, so that a queue is judged as a measured one is."""
    numbers, zeros, ones = np.arange(len(start)), np.zeros_like(start), np.ones_like(start)
    causes = np.full(len(start), "")
    requests = (numbers, zeros, numbers, ones, ones, start, start, last, zeros + OK, ones, ones, causes)
    return Recording(0, True, *requests, first, ones.astype(np.int32), {}, {})


def _quantiles(gaps: list[tuple[float, int]]) -> Floats:
    values, counts = np.array(gaps or [(0, 0)]).T
    order = np.argsort(values)
    ranks = np.cumsum(counts[order])
    wanted = np.linspace(1, ranks[-1], min(int(ranks[-1]), GAP_QUANTILES))
    return np.asarray(values[order][np.searchsorted(ranks, wanted)], float)
