"""Figures for traffic beyond the plain grid: rates, steady state, prefix hits, turns and objectives."""

from __future__ import annotations

import numpy as np

from profile_generation.analysis import latency, load, slo
from profile_generation.analysis.advice import advice_for
from profile_generation.analysis.backlog import OVERLOAD, backlog
from profile_generation.analysis.engine_facts import TEMPLATE_TOKENS
from profile_generation.analysis.evidence import share_exceeds
from profile_generation.analysis.point_data import OkRequests, PointData
from profile_generation.protocol.recorder import FAILED
from profile_generation.settings.traffic import MAX_REQUESTS
from profile_generation.store.recording import Recording
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Notice, Point, has_warning
from profile_generation.store.schema.traffic import ConversationFigures, Traffic, TurnFigures
from profile_generation.workload.points import SYNTHETIC_ADVICE

#: The engine has seen a prompt before if this share of it is cached. We warn past the second share of prompts.
_MOSTLY, _TELLING_SHARE = 0.8, 0.05
_TOO_SHORT = "absent: the run was too short to tell; raise -n or --duration"


def annotate(point: Point, point_data: PointData) -> None:
    s, recordings = point_data.inputs, point_data.recordings
    slo.annotate(point, point_data)
    _note_drafts(point, s, recordings)
    shaped = point.rate or s.staggered or s.duration_s or s.num_prompts or s.shared_prefix or s.turns > 1
    if not point.metrics.requests_ok or not recordings or not (shaped or s.command != "sweep"):
        return
    traffic = point.traffic = Traffic()
    # Only under a schedule does a request start before it is sent.
    scheduled = any((r.request_sent_ns != r.request_start_ns).any() for r in recordings)
    open_loop = point.rate is not None or scheduled
    traced = any("reusable_tokens" in r.facts for r in recordings)
    chained = s.turns > 1 or (traced and any(r.request_turn.any() for r in recordings))
    if open_loop:
        _note_arrivals(point, traffic, recordings)
    else:
        traffic.opening_burst = not s.staggered
        if not point.incomplete:  # else the cut explains any idle session or early end
            _note_sessions(point, recordings)
            _note_supply(point, s, recordings)
    traffic.steady = load.steady(recordings, open_loop)
    if traffic.steady is None:
        point.sources["traffic.steady"] = "absent: the drain began before the ramp ended; send more requests"
    if s.has_dataset or s.random_lengths:
        traffic.tokenized_in_request = any((r.fact("tokenized_in_request") == 1).any() for r in recordings)
    if s.shared_prefix or s.turns > 1 or traced:
        _note_hits(point, traffic, s, recordings)
    elif s.has_dataset and (point.rate is not None or not scheduled):  # 0.1.0's replays record no intent
        _note_cached_rows(point, OkRequests(recordings))
    if chained:
        _note_conversations(point, traffic, recordings, s.duration_s is not None and not open_loop)
        last = max(int(r.request_turn.max(initial=0)) for r in recordings)
        traffic.turns = [_turn_figures(turn, recordings) for turn in range(last + 1)]
        if any((r.fact("reply_synthetic") == 1).any() for r in recordings):
            source = "estimated: the engine yields no ids, so filler stands for replies"
            point.sources["traffic.turns"] = source


def _note_drafts(point: Point, s: Inputs, recordings: list[Recording]) -> None:
    """Warn of random prompts under speculative decoding, which a server or a plug-in shows only by drafts."""
    said = has_warning(point, "synthetic_prompts")
    if not (said or s.real_text) and any((r.fact("draft_tokens") > 0).any() for r in recordings):
        message = f"Random token ids distort draft acceptance. {SYNTHETIC_ADVICE}"
        point.warnings.append(Notice("synthetic_prompts", message))


def _note_arrivals(point: Point, traffic: Traffic, recordings: list[Recording]) -> None:
    traffic.offered_rate = load.offered_rate(recordings)
    traffic.achieved_rate = load.achieved_rate(recordings)
    if traffic.achieved_rate is None:
        point.sources["traffic.achieved_rate"] = _TOO_SHORT
    delays_ns = [(r.request_sent_ns - r.request_start_ns)[r.request_turn == 0] for r in recordings]
    traffic.send_delay_ms = latency.distribution(np.concatenate(delays_ns) / latency.NS_PER_MS)
    _note_queue(point, traffic, recordings)


def _note_queue(point: Point, traffic: Traffic, recordings: list[Recording]) -> None:
    backlogs = [each for each in map(backlog, recordings) if each]
    overloads = [each.overload for each in backlogs if each.growing]
    # One repeat in many is what chance gives.
    if overloads and 2 * len(overloads) >= len(backlogs):
        traffic.queue_growing = True
        achieved = f", {traffic.achieved_rate:.3g}/s achieved" if traffic.achieved_rate else ""
        message = (
            f"The queue grows: each second of arrivals adds {np.median(overloads):.2f} s of waiting "
            f"({traffic.offered_rate or 0:.3g}/s offered{achieved}). "
            "These latencies depend on the length of the run. Lower the rate."
        )
        point.warnings.append(Notice("queue_growing", message))
    elif all(map(load.arrivals_outlast_ramp, recordings)) and (
        backlogs and max(each.overload for each in backlogs) <= OVERLOAD
    ):
        traffic.queue_growing = False
    else:
        point.sources["traffic.queue_growing"] = _TOO_SHORT


def _note_sessions(point: Point, recordings: list[Recording]) -> None:
    sessions = min(len(np.unique(r.request_session)) for r in recordings)
    if sessions < (point.concurrency or 0):
        message = (
            f"Only {sessions:,} of the {point.concurrency:,} sessions sent a request. "
            "Give the point more requests (-n) or time (--duration)."
        )
        point.warnings.append(Notice("concurrency_not_reached", message))


def _note_supply(point: Point, s: Inputs, recordings: list[Recording]) -> None:
    # A trace with shared prefixes or sessions is played once, so it may well end early.
    once = (
        s.has_dataset
        and s.turns == 1
        and any(r.request_turn.any() or (r.fact("reusable_tokens") > 0).any() for r in recordings)
    )
    if s.duration_s is None or s.num_prompts or once:
        return
    lasted_s = min(int(r.request_end_ns.max(initial=r.start_ns)) - r.start_ns for r in recordings) / 1e9
    if lasted_s + s.think_time_s < 0.99 * s.duration_s:
        message = (
            f"The requests ran out after {lasted_s:.3g} s of --duration {s.duration_s:g}: "
            f"a point has at most {MAX_REQUESTS:,}. Use longer requests, or less load."
        )
        point.warnings.append(Notice("requests_ran_out", message))


def _note_hits(point: Point, traffic: Traffic, s: Inputs, recordings: list[Recording]) -> None:
    ok = OkRequests(recordings)
    cached = point.engine_facts.cached_tokens if point.engine_facts else None
    prompt_tokens = max(int(ok.prompt_tokens.sum()), 1)
    traffic.intended_hit_rate = sum(_reusable_tokens(r, s) for r in recordings) / prompt_tokens
    # A trace's reuse matters once it is more than a system prompt's few tokens.
    expected = s.shared_prefix or (s.turns == 1 and traffic.intended_hit_rate > _TELLING_SHARE)
    remedy = advice_for(point).prefix_caching.capitalize()
    if cached is None:
        off = point.engine and point.engine.settings.get("enable_prefix_caching") is False
        why = point.sources.get(
            "engine_facts.cached_tokens", "absent: the engine does not report cached tokens"
        )
        point.sources["traffic.observed_hit_rate"] = (
            "absent: the engine's prefix cache is off" if off else why
        )
        if off and expected:
            message = f"The engine computes the shared prefix anew each time. {remedy}."
            point.warnings.append(Notice("prefix_not_cached", message))
        return
    traffic.observed_hit_rate = cached / prompt_tokens
    point.sources["traffic.observed_hit_rate"] = "engine"
    if expected and traffic.observed_hit_rate < traffic.intended_hit_rate / 2:
        otherwise = ". It may also be too small, or its blocks longer than the shared prefixes"
        if s.shared_prefix:
            otherwise = ", and make --shared-prefix a multiple of the cache's block"
        message = (
            f"{traffic.observed_hit_rate:.0%} of the prompt tokens came from the cache, where "
            f"{traffic.intended_hit_rate:.0%} could. {remedy} if it is off{otherwise}."
        )
        point.warnings.append(Notice("prefix_not_cached", message))


def _note_cached_rows(point: Point, ok: OkRequests) -> None:
    """Warn if a data set's prompts were cached, as they are after an earlier run against the same server."""
    known = int((ok.fact("cached_tokens") > np.maximum(_MOSTLY * ok.prompt_tokens, TEMPLATE_TOKENS)).sum())
    if share_exceeds(known, len(ok), _TELLING_SHARE):
        message = (
            f"{known:,} of {len(ok):,} prompts came almost whole from the engine's cache. Unless your "
            "traffic repeats itself too, prefill looks too fast: restart the server, or use other rows."
        )
        point.warnings.append(Notice("prompts_cached", message))


def _reusable_tokens(r: Recording, s: Inputs) -> int:
    """The tokens that a cache could serve: a first turn's shared prefix, and a later one's whole history."""
    if "reusable_tokens" in r.facts:  # a trace says so itself
        return int(np.nansum(r.fact("reusable_tokens")[r.ok]))
    if s.turns == 1:
        return s.shared_prefix * int(r.ok.sum())
    order = np.lexsort((r.request_turn, r.request_conversation))
    history = np.roll((r.request_prompt_tokens + r.request_output_tokens)[order], 1)
    return int(np.where(r.request_turn[order] == 0, s.shared_prefix, history)[r.ok[order]].sum())


def _note_conversations(point: Point, traffic: Traffic, recordings: list[Recording], timed: bool) -> None:
    """Times of whole conversations. Where a point was ended by the clock, each session's last may be cut."""
    may_be_cut = timed or point.incomplete
    begun, totals_ns, busy_ns = 0, [], []
    for r in (r for r in recordings if len(r.ok)):
        order = np.lexsort((r.request_turn, r.request_conversation))
        firsts = np.unique(r.request_conversation[order], return_index=True)[1]
        starts_ns, ends_ns = r.request_start_ns[order], r.request_end_ns[order]
        whole = np.logical_and.reduceat(r.ok[order], firsts)
        if may_be_cut:
            latest_first = np.argsort(-starts_ns[firsts], kind="stable")
            sessions = r.request_session[order][firsts][latest_first]
            whole[latest_first[np.unique(sessions, return_index=True)[1]]] = False
        begun += len(firsts)
        totals_ns.append((np.maximum.reduceat(ends_ns, firsts) - starts_ns[firsts])[whole])
        busy_ns.append(np.add.reduceat(ends_ns - starts_ns, firsts)[whole])
    total_ms, busy_ms = (np.concatenate(each) / latency.NS_PER_MS for each in (totals_ns, busy_ns))
    traffic.conversations = ConversationFigures(
        begun=begun,
        completed=len(total_ms),
        total_ms=latency.distribution(total_ms),
        in_requests_ms=latency.distribution(busy_ms),
    )
    if may_be_cut:
        kind = "estimated" if len(total_ms) else "absent"
        point.sources["traffic.conversations"] = (
            f"{kind}: each session's last is left out, since the point's end may have cut it"
        )
    elif not len(total_ms):
        point.sources["traffic.conversations"] = "absent: each had a turn that failed or was cancelled"


def _turn_figures(turn: int, recordings: list[Recording]) -> TurnFigures:
    chosen = [(r, r.ok & (r.request_turn == turn)) for r in recordings]
    prompt = np.concatenate([r.request_prompt_tokens[which] for r, which in chosen])
    failed = sum(int((r.request_outcome[r.request_turn == turn] == FAILED).sum()) for r in recordings)
    figures = TurnFigures(turn=turn + 1, requests_ok=len(prompt), requests_failed=failed)
    if len(prompt):
        output = np.concatenate([r.request_output_tokens[which] for r, which in chosen])
        figures.prompt_tokens, figures.output_tokens = float(prompt.mean()), float(output.mean())
        for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
            values = np.concatenate([latency.SAMPLES[name](r)[which] for r, which in chosen])
            setattr(figures, name, latency.distribution(values))
    return figures
