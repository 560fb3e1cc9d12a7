"""Where the first-token time of the median and of the slowest requests went, and what to try."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from profile_generation.analysis import latency
from profile_generation.analysis.advice import advice_for, keeping_up
from profile_generation.analysis.explain.prefill_cost import Waits, prefills
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.analysis.lateness import before_send, blocked_ms, held_ms
from profile_generation.analysis.point_data import PointData
from profile_generation.backends.table import backend_of
from profile_generation.store.recording import Floats, Ints, Recording
from profile_generation.store.schema.explain import Explanation
from profile_generation.store.schema.first_token import FirstTokenSplits, Split
from profile_generation.store.schema.run import Point
from profile_generation.worker.loop_lag import PERIOD_NS

KEY = "explanation.first_token"
_NO_RATE = "the server tells no times, and the prompts did not differ enough in length or load to show them"
#: The parts in the order in which a request meets them, each with why it may be absent.
PARTS = {
    "session_wait": "",
    "late_send": "",
    "connection": "an engine in the worker needs none",
    "queue": "the engine does not report each request's wait",
    "others_prefill": _NO_RATE,
    "own_prefill": _NO_RATE,
    "loop_lag": "the tokens were not stamped on an event loop",
    "unknown": "",
}
_ESTIMATES = {
    "others_prefill": "inferred from when other requests got their first tokens",
    "own_prefill": "the least that a prompt of its length took",
    "loop_lag": "the most that a blocked event loop held up the request or its stamp",
}
#: Prompts that are this many times longer than a request's own can be made to let it pass.
_MUCH_LONGER = 4
#: An engine that prepares one step while another runs has this many ahead of a new request.
_STEPS_AHEAD = 2
#: An engine may work on while the loop is blocked, so a block must cover this much of what is unexplained.
_LEAST_BLOCKED = 0.8
#: A part with less than this share of the time is too small to be named in place of what is unknown.
_LEAST_CAUSE = 0.2
_GAPS_READ = 100_000


@dataclass(frozen=True)
class Requests:
    """The requests that have a first-token time. A part that could not be observed is left out."""

    ttft_ms: Floats
    ms_by_part: dict[str, Floats]
    tokens: Floats
    #: The mean length of the prompts that each waited behind, weighted by length.
    behind_tokens: Floats
    #: Whether it was sent as a closed loop's sessions all started.
    in_opening_burst: Floats


def annotate(point: Point, point_data: PointData) -> None:
    repeats = [split_each(point, r) for r in point_data.recordings if latency.timed_by_token(r).any()]
    if not repeats:
        point.sources[KEY] = "absent: no request has a first-token time"
        return
    seen = [part for part in PARTS if all(part in each.ms_by_part for each in repeats)]
    requests = Requests(
        ms_by_part={part: np.concatenate([each.ms_by_part[part] for each in repeats]) for part in seen},
        **{
            name: np.concatenate([getattr(each, name) for each in repeats])
            for name in ("ttft_ms", "tokens", "behind_tokens", "in_opening_burst")
        },
    )
    median, slowest = (
        _mean(point, requests, chosen, point_data.inputs.staggered)
        for chosen in median_and_slowest(requests.ttft_ms)
    )
    point.explanation = point.explanation or Explanation()
    point.explanation.first_token = FirstTokenSplits(median=median, slowest=slowest)
    for part, why in PARTS.items():
        if part not in seen:
            how = advice_for(point).report_queue if part == "queue" else ""
            point.sources[f"{KEY}.{part}"] = f"absent: {why}" + (f"; {how}" if how else "")
        elif part in _ESTIMATES:
            point.sources[f"{KEY}.{part}"] = f"estimated: {_ESTIMATES[part]}"


def median_and_slowest(ttft_ms: Floats) -> tuple[Ints, Ints]:
    """The indices of the middle tenth and of the slowest hundredth. Neither is empty."""
    order, count = np.argsort(ttft_ms, kind="stable"), len(ttft_ms)
    left_out = min(count * 45 // 100, (count - 1) // 2)
    return order[left_out : count - left_out], order[-math.ceil(count / 100) :]


def split_each(point: Point, r: Recording) -> Requests:
    """The parts of each request of one repeat, in the order of their first tokens."""
    # A request that failed or was cancelled after its first token has held up the others all the same.
    which = np.flatnonzero((r.request_chunks > 0) & (r.fact("buffered") != 1))
    which = which[np.argsort(r.chunk_ns[r.first_chunk[which]], kind="stable")]
    first_ns = r.chunk_ns[r.first_chunk[which]]
    sent_ns, step_ns = np.minimum(r.request_sent_ns[which], first_ns), _step_ns(r)

    def fact_ms(name: str, most_ms: Floats) -> Floats:
        return np.clip(np.nan_to_num(r.fact(name)[which]), 0, most_ms)

    before = before_send(r, point.concurrency)
    parts = {"session_wait": before.session_wait_ms[which], "late_send": before.late_ms[which]}
    upload_ms = fact_ms("upload_ms", (first_ns - sent_ns) / NS_PER_MS)
    if over_http := backend_of(point.backend).over_http:
        parts["late_send"] += (ours_ms := fact_ms("upload_wait_ms", upload_ms))
        parts["connection"] = before.connect_ms[which] + upload_ms - ours_ms
    arrived_ns = sent_ns + _ns(upload_ms)
    left_ms = (first_ns - arrived_ns) / NS_PER_MS

    def take(part: str, ms: Floats) -> None:
        """No part gets more than those before it have left."""
        nonlocal left_ms
        taken_ms = np.clip(ms, 0, np.maximum(left_ms, 0))
        parts[part], left_ms = parts.get(part, 0) + taken_ms, left_ms - taken_ms

    queued_until_ns = arrived_ns + _ns(fact_ms("queue_ms", left_ms))
    told_ns = first_ns - _ns(np.fmin(r.fact("prefill_time_ms")[which], left_ms))
    outside_ms = _outside_engine_ms(point) if over_http and "prefill_time_ms" not in r.facts else 0.0
    ready_ns = np.maximum(queued_until_ns + round((outside_ms or 0) * NS_PER_MS), told_ns)
    tokens = np.maximum(r.request_prompt_tokens[which] - np.nan_to_num(r.fact("cached_tokens")[which]), 1)
    found = prefills(Waits(tokens, np.minimum(ready_ns, first_ns), first_ns, step_ns), outside_ms is not None)

    if found:
        take("own_prefill", found.own_ns / NS_PER_MS)
    if (lag_ms := held_ms(r, queued_until_ns, first_ns)) is not None:
        take("loop_lag", lag_ms)
    if found:
        take("others_prefill", (found.busy.overlap_ns(arrived_ns, first_ns) - found.work_ns) / NS_PER_MS)
    if np.isfinite(r.fact("queue_ms")[which]).any():
        # The time in the queue during which the engine prefilled others is theirs: a larger batch would not save it.
        theirs_ns = found.busy.overlap_ns(arrived_ns, queued_until_ns) if found else 0
        take("queue", (queued_until_ns - arrived_ns - theirs_ns) / NS_PER_MS)
    if lag_ms is not None:
        # A block that ended earlier may have kept the request from the engine.
        earlier_ms = blocked_ms(r, arrived_ns, first_ns, max(_STEPS_AHEAD * step_ns, PERIOD_NS)) - lag_ms
        take("loop_lag", earlier_ms * (earlier_ms > _LEAST_BLOCKED * left_ms))

    timed = latency.timed_by_token(r)[which]
    opening = (sent_ns < first_ns[0]) & np.array_equal(r.request_start_ns, r.request_sent_ns)
    return Requests(
        ttft_ms=latency.request_ttft_ms(r)[which][timed],
        ms_by_part={part: ms[timed] for part, ms in parts.items()},
        tokens=tokens[timed],
        behind_tokens=_behind_tokens(tokens, arrived_ns, first_ns, step_ns)[timed],
        in_opening_burst=opening[timed],
    )


def _ns(ms: Floats) -> Ints:
    return (ms * NS_PER_MS).astype(np.int64)


def _outside_engine_ms(point: Point) -> float | None:
    """The mean time in a server's API and on the network, if its own histogram shows that."""
    theirs = point.engine_facts.first_token if point.engine_facts else None
    return None if theirs is None or theirs.outside_engine_ms is None else max(theirs.outside_engine_ms, 0)


def _step_ns(r: Recording) -> float:
    """A short gap between chunks, since under load even the median one may hold prefill."""
    later = np.flatnonzero(latency.chunks_with_gap(r))
    later = later[:: len(later) // _GAPS_READ + 1]
    return float(np.quantile(r.chunk_ns[later] - r.chunk_ns[later - 1], 0.1)) if len(later) else 0.0


def _behind_tokens(tokens: Floats, arrived_ns: Ints, first_ns: Ints, step_ns: float) -> Floats:
    """Of the other prompts whose first token came during each wait, or in the step that ended it."""
    begin, end = np.searchsorted(first_ns, [arrived_ns, first_ns + int(step_ns / 2) + 1])

    def others(values: Floats) -> Floats:
        until = np.concatenate([[0], np.cumsum(values)])
        return np.asarray(until[end] - until[begin] - values)

    return others(tokens**2) / np.maximum(others(tokens), 1)


def _mean(point: Point, requests: Requests, chosen: Ints, staggered: bool) -> Split:
    ttft_ms = float(requests.ttft_ms[chosen].mean())
    known = {part: float(ms[chosen].mean()) for part, ms in requests.ms_by_part.items()}
    known["unknown"] = max(0.0, ttft_ms - sum(known.values()))
    # The wait for the steps under way is in no engine's queue time, and is no fault.
    telling = known | {"unknown": known["unknown"] - _STEPS_AHEAD * (point.metrics.chunk_gap_ms.p50 or 0)}
    if "own_prefill" not in known or point.metrics.peak_concurrency == 1:
        telling = known
    if known[max(telling, key=lambda part: telling[part])] < _LEAST_CAUSE * ttft_ms:
        telling = known
    split = Split(
        requests=len(chosen),
        ttft_ms=ttft_ms,
        ms_by_part={part: known.get(part) for part in PARTS},
        prompt_tokens=float(requests.tokens[chosen].mean()),
        cause=max(telling, key=lambda part: telling[part]),
        remedy="",
    )
    if known.get("others_prefill"):
        behind = requests.behind_tokens[chosen]
        if (weights := requests.ms_by_part["others_prefill"][chosen] * (behind > 0)).any():
            split.behind_prompt_tokens = float(np.average(behind, weights=weights))
    split.remedy = _remedy(point, split, not staggered and requests.in_opening_burst[chosen].mean() > 0.5)
    return split


def _remedy(point: Point, split: Split, in_opening_burst: bool) -> str:
    advice = advice_for(point)
    against_queue = f"lower the load, or {advice.more_requests}"
    if split.cause == "others_prefill":
        if in_opening_burst:
            return "all sessions started at once, so add --stagger unless your traffic does too"
        if (split.behind_prompt_tokens or 0) >= _MUCH_LONGER * split.prompt_tokens:
            return advice.short_prompts_first
        return "lower the load, or spread it over more GPUs"
    if split.cause == "unknown" and split.ms_by_part["queue"] is None:
        queue = point.engine_facts.queue_ms if point.engine_facts else None
        if queue and queue.mean and 2 * queue.mean > (point.metrics.ttft_ms.mean or 0):
            return f"the server's mean queue time is {queue.mean:,.0f} ms, so {against_queue}"
        return f"to see the queue, {advice.report_queue or 'use an engine that reports it'}"
    return {
        "session_wait": "raise --concurrency, or lower the rate",
        "late_send": keeping_up(point),
        "connection": "move the client nearer to the server, or send smaller requests",
        "queue": against_queue,
        "own_prefill": f"shorten the prompts, or let them share a prefix and {advice.prefix_caching}",
        "loop_lag": keeping_up(point),
        "unknown": "look for stalls at that time in the report's timeline, and for a gateway before the engine",
    }[split.cause]
