"""What the engine reports of its own requests, and whether it queued those that it was meant to run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from profile_generation.analysis import server_counters
from profile_generation.analysis.advice import advice_for
from profile_generation.analysis.latency import distribution, generating_ns, peak_overlap
from profile_generation.analysis.point_data import OkRequests, PointData, polled
from profile_generation.store.recording import Recording
from profile_generation.store.schema.engine import EngineFacts
from profile_generation.store.schema.run import Notice, Point

#: The polls that it takes to show a standing queue. Fewer may all have caught the opening burst.
_LEAST_POLLS = 5
#: The longest likely chat template. A server caches it even where no two prompts share a prefix.
TEMPLATE_TOKENS = 48


def annotate(point: Point, point_data: PointData) -> None:
    recordings = point_data.recordings
    if not recordings:
        return
    facts = _facts(recordings)
    server_counters.complete(point, facts, point_data)
    _add_shares(facts, OkRequests(recordings))
    _mend_stale_gauge(point, facts, point_data)
    known = [name for name in facts.__struct_fields__ if getattr(facts, name) is not None]
    point.engine_facts = facts if known else None
    for name in known:
        point.sources.setdefault(f"engine_facts.{name}", "engine")
    if reason := _why_queued(point, facts, point_data):
        remedy = advice_for(point).more_requests
        message = (
            f"the engine queued requests instead of running all {point.metrics.peak_concurrency} at once: "
            f"{reason}. The wait is part of first-token latency. Lower the load, or {remedy}."
        )
        point.warnings.append(Notice("engine_queued", message))
    s = point_data.inputs
    unique_prompts = not (s.shared_prefix or s.turns > 1 or s.real_text)
    if unique_prompts and (facts.cached_tokens or 0) > TEMPLATE_TOKENS * (point.metrics.requests_ok or 0):
        message = (
            f"{facts.cached_fraction:.0%} of the prompt tokens came from the engine's cache, though no two "
            "prompts share a prefix, so prefill looks too fast. Use another --seed, or restart the server."
        )
        point.warnings.append(Notice("unexpected_cache_hits", message))


def _facts(recordings: Sequence[Recording]) -> EngineFacts:
    ok = OkRequests(recordings)

    def total(name: str) -> int | None:
        return ok.total(name) if np.isfinite(ok.fact(name)).any() else None

    def peak(name: str) -> int | None:
        values = polled(recordings, name)
        return int(values.max()) if len(values) else None

    queue_ms = distribution(ok.fact("queue_ms"))
    return EngineFacts(
        queue_ms=queue_ms if queue_ms.count else None,
        cached_tokens=total("cached_tokens"),
        draft_tokens=total("draft_tokens"),
        accepted_draft_tokens=total("accepted_draft_tokens"),
        preemptions=total("preemptions"),
        peak_running_requests=peak("running_requests"),
        peak_waiting_requests=peak("waiting_requests"),
    )


def _add_shares(facts: EngineFacts, ok: OkRequests) -> None:
    # A server leaves the count out of a reply where it is zero, and its counter covers every request.
    counted = ~np.isnan(ok.fact("cached_tokens")) | ~np.isnan(ok.fact("prompt_from_usage"))
    counted_prompt_tokens = int(ok.prompt_tokens[counted].sum())
    if facts.cached_tokens is not None and counted_prompt_tokens:
        facts.cached_fraction = facts.cached_tokens / counted_prompt_tokens
    if facts.draft_tokens and facts.accepted_draft_tokens is not None:
        facts.draft_acceptance = facts.accepted_draft_tokens / facts.draft_tokens


def _most_generating(recordings: Sequence[Recording]) -> int:
    return max(peak_overlap(*generating_ns(r, r.request_chunks > 0)) for r in recordings)


def _mend_stale_gauge(point: Point, facts: EngineFacts, point_data: PointData) -> None:
    """A gauge that is seldom set can miss a whole batch, which our own streams show."""
    stale = [page.stale for each in point_data.measured for page in each.repeat.metrics_pages if page.stale]
    generating = _most_generating(point_data.recordings) if stale else 0
    if facts.peak_running_requests is not None and facts.peak_running_requests < generating:
        facts.peak_running_requests = generating
        how = f"the most streams between their first and last token, since {stale[0]}"
        point.sources["engine_facts.peak_running_requests"] = f"estimated: {how}"


def _why_queued(point: Point, facts: EngineFacts, point_data: PointData) -> str | None:
    """The strongest sign that the engine queued requests, if any. Taking turns at prefill is no queue."""
    in_flight, recordings = point.metrics.peak_concurrency, point_data.recordings
    if not in_flight or _most_generating(recordings) >= in_flight:
        return None
    settings = point.engine.settings if point.engine else {}
    batch, ranks = settings.get("max_batch_size"), settings.get("dp", 1)
    if isinstance(batch, int) and isinstance(ranks, int) and in_flight > batch * ranks:
        return f"its max_batch_size is {batch}"

    capacity = polled(recordings, "kv_capacity_tokens")
    request_tokens = np.concatenate([r.request_prompt_tokens + r.request_output_tokens for r in recordings])
    least_needed = int(np.sort(request_tokens)[:in_flight].sum())
    # Requests hold a shared block once, so where any may be shared their lengths prove nothing.
    inputs, caching = point_data.inputs, settings.get("enable_prefix_caching")
    may_share = (
        (inputs.shared_prefix or inputs.real_text) and facts.cached_tokens != 0 and caching is not False
    )
    if len(capacity) and least_needed > capacity.max() and not may_share:
        return f"they need {least_needed:,} tokens of KV cache and the pool holds {capacity.max():,.0f}"

    waiting, running = polled(recordings, "waiting_requests"), facts.peak_running_requests
    mostly_waiting = len(waiting) >= _LEAST_POLLS and np.median(waiting) > 0
    if mostly_waiting and running is not None and running < in_flight:
        return f"it ran at most {running}, while up to {facts.peak_waiting_requests} waited"

    queue_ms, e2e_ms = facts.queue_ms and facts.queue_ms.p90, point.metrics.e2e_ms.p90
    if queue_ms and e2e_ms and queue_ms > e2e_ms / 3:
        return f"it reports {queue_ms:,.0f} ms in its queue, of {e2e_ms:,.0f} ms end to end (both p90)"
    return None
