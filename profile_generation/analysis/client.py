"""The HTTP client's own part in the figures, and where a server's token counts came from."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from profile_generation.analysis import client_nodes, latency
from profile_generation.analysis.evidence import TELLING_SHARE, distorted_share, distorts, share_exceeds
from profile_generation.analysis.latency import NS_PER_MS, distribution, request_e2e_ms, request_ttft_ms
from profile_generation.analysis.point_data import OkRequests, PointData, polled
from profile_generation.store.recording import Floats, Recording
from profile_generation.store.schema.client import Client
from profile_generation.store.schema.run import Notice, Point


def annotate(point: Point, point_data: PointData) -> None:
    # Only the HTTP client notes a send delay, and it does so for every request that it sends.
    recordings = [recording for recording in point_data.recordings if "send_delay_ms" in recording.facts]
    if not recordings:
        return
    ok = OkRequests(recordings)

    def of_all(name: str) -> Floats:
        return np.concatenate([recording.fact(name) for recording in recordings])

    stamped = ok.total("unstamped_reads") <= TELLING_SHARE * ok.total("reads")
    client = point.client = Client(
        clock=None if not ok.total("reads") else "kernel" if stamped else "process",
        clock_steps=len(polled(recordings, "clock_step_ms")),
        lag_ms=distribution(ok.fact("client_lag_ms")),
        send_delay_ms=distribution(of_all("send_delay_ms")),
        connect_ms=distribution(of_all("connect_ms")),
        upload_bytes=distribution(ok.fact("upload_bytes")),
        upload_ms=distribution(ok.fact("upload_ms")),
        events=ok.total("events"),
        merged_events=ok.total("merged_events"),
        resent_requests=int(np.nansum(of_all("resent"))),
    )
    client_nodes.annotate(point, point_data, client)
    if client.clock == "process":
        source = "estimated: no kernel stamps, so the time since the client last looked"
        point.sources["client.lag_ms"] = source
    if any(recording.ok.any() for recording in recordings):
        _name_sources(point, ok)
        _mark_merged(point, ok, recordings)
        point.warnings += _count_warnings(ok)
        if distortions := list(_distortions(client, ok, point.metrics.peak_concurrency or 1)):
            processes, remedy = point_data.inputs.client_processes, "Give the client idle cores"
            if (point.metrics.peak_concurrency or math.inf) > processes:  # a stream has one process at most
                remedy += f" and try --client-processes {2 * processes}, or lower the load"
            message = f"The client did not keep up: {'; '.join(distortions)}. {remedy}."
            point.warnings.append(Notice("client_bound", message))
        if point_data.inputs.client_processes > 1 or len({node.name for node in client.nodes}) > 1:
            point.warnings += _queue_warnings(ok)
    if client.clock_steps:
        message = (
            "The wall clock, on which the kernel stamps packets, was stepped during this point. Chunks that "
            "were waiting to be read may be off by up to the client's lag. Measure again to be sure."
        )
        point.warnings.append(Notice("clock_step", message))
    if client.resent_requests:
        message = (
            f"{client.resent_requests:,} requests were sent again, once each, because a reused connection "
            "closed before any reply. If there are many, raise the server's keep-alive time."
        )
        point.warnings.append(Notice("resent", message))
    if left_open := int(np.nansum(of_all("left_open"))):
        message = (
            f"The server left {left_open:,} responses open after their finish reason or [DONE], so the client "
            "hung up after a short wait. Latencies stand, but that wait and the new connections lower the "
            "throughput. Check the server, or any proxy before it, for a response that is never ended."
        )
        point.warnings.append(Notice("stream_left_open", message))


def _name_sources(point: Point, ok: OkRequests) -> None:
    for figure, fact, otherwise in (
        ("metrics.input_tokens", "prompt_from_usage", "the length that was sent"),
        ("metrics.output_tokens", "output_from_usage", "counted from the stream"),
    ):
        missing = len(ok) - ok.total(fact)
        reason = f"the server gave no usage for {missing:,} of {len(ok):,} requests"
        point.sources[figure] = f"estimated: {otherwise}; {reason}" if missing else "engine"
    if ok.total("output_from_usage") < len(ok):
        for figure in ("metrics.output_tok_per_s", "metrics.total_tok_per_s"):
            point.sources[figure] = point.sources["metrics.output_tokens"]


def _mark_merged(point: Point, ok: OkRequests, recordings: list[Recording]) -> None:
    """A chunk that was read with the next has lost its own time, so the figures that need it are estimates."""
    if (share := _late_share(ok)) > TELLING_SHARE:
        why = f"the client read {share:.1%} of the chunks late, together with the next"
        _mark(point, ["itl_ms", "chunk_gap_ms"], why)
    elif share and max(map(_worst_gap, recordings))[1]:
        _mark(point, ["chunk_gap_ms"], "the worst gap may be the client's, which read several chunks at once")
    if (share := distorts(_first_read_late_ms(ok), ok.each(request_ttft_ms)).mean()) > TELLING_SHARE:
        why = f"the client read {share:.1%} of the first tokens late, together with the second"
        _mark(point, ["ttft_ms", "tpot_ms"], why)


def _worst_gap(recording: Recording) -> tuple[float, bool]:
    """The longest gap in ms, and whether it may end in a late read. One pause of the client's is enough for that."""
    if not len(gaps_ms := latency.chunk_gap_ms(recording)):
        return 0.0, False
    chunk = np.flatnonzero(latency.chunks_with_gap(recording))[gaps_ms.argmax()]
    request = np.searchsorted(recording.request_chunks.cumsum(), chunk, side="right")
    is_late = recording.chunk_tokens[chunk] > 1 and recording.fact("late_events")[request] > 0
    return float(gaps_ms.max()), bool(is_late)


def _mark(point: Point, names: list[str], why: str) -> None:
    for key in (f"metrics.{name}" for name in names):
        source = point.sources.get(key, "")
        if not source.startswith("absent"):
            point.sources[key] = f"{source}; {why}" if source.startswith("estimated") else f"estimated: {why}"


def _late_share(ok: OkRequests) -> float:
    return ok.total("late_events") / max(1, ok.total("events"))


def _first_read_late_ms(ok: OkRequests) -> Floats:
    return ok.fact("late_first_events") * _gap_ms(ok)


def _gap_ms(ok: OkRequests) -> Floats:
    """Each request's mean time between two events."""
    events = ok.fact("events")
    gap_ms = np.full(len(events), np.nan)
    np.divide(ok.each(_span_ms), events - 1, out=gap_ms, where=events > 1)
    return gap_ms


def _count_warnings(ok: OkRequests) -> Iterator[Notice]:
    if uncounted := len(ok) - ok.total("output_from_usage"):
        yield Notice(
            "no_usage",
            f"The server gave no token counts for {uncounted:,} of {len(ok):,} requests, so their lengths, "
            "and the throughput, are estimates. --tokenizer makes them closer.",
        )
    target, counted = ok.fact("target_prompt_tokens"), ok.prompt_tokens
    # A server may put its start token in front of the ids that it is sent.
    if (off := np.abs(counted - target) > 1).any():
        yield Notice(
            "prompt_length",
            f"The server counted {counted[off].mean():,.1f} prompt tokens on average where "
            f"{target[off].mean():,.1f} were asked for, in {off.sum():,} of {len(ok):,} requests. The "
            "figures use its count. Name the model's own tokenizer with --tokenizer; a prompt cannot be "
            "shorter than the chat template, and some servers cut one that is longer than their context.",
        )
    if conflicts := ok.total("usage_conflict"):
        yield Notice(
            "usage_conflict",
            f"In {conflicts:,} of {len(ok):,} requests the server's token counts contradict each other, or are "
            "fewer than its stream held. The figures use its count of the output, so throughput and time per "
            "token may be wrong. Measure the engine directly if a gateway is in between.",
        )
    if hidden := ok.total("hidden_tokens"):
        yield Notice(
            "hidden_reasoning",
            f"The server counted {hidden:,} reasoning tokens that it never streamed. First-token time "
            "includes making them and decode speed is unreliable. Turn reasoning off, or have it streamed, "
            "through --extra-body.",
        )


def _queue_warnings(ok: OkRequests) -> Iterator[Notice]:
    late_ms = ok.each(lambda r: (r.request_sent_ns - r.request_start_ns) / NS_PER_MS)
    first_ms = np.fmin(ok.each(request_ttft_ms), ok.each(request_e2e_ms))
    if share := distorted_share(late_ms - ok.fact("send_delay_ms"), first_ms):
        yield Notice(
            "split_queue",
            f"{share:.1%} of the requests waited for a slot of their own client process, perhaps while "
            "another had one free, so latency may be higher than with one queue. Raise the cap on "
            "concurrency, or use one client process.",
        )


def _distortions(client: Client, ok: OkRequests, streams: int) -> Iterator[str]:
    lag_ms, gap_ms = ok.fact("client_lag_ms"), _gap_ms(ok)
    # One pause of the client's makes it late for every stream.
    if share_exceeds(ok.total("late_events"), ok.total("events"), TELLING_SHARE, together=streams):
        yield (
            f"{_late_share(ok):.1%} of the chunks were read late, together with the next "
            f"(lag up to {np.nanmax(lag_ms):.1f} ms), which blurs the token gaps"
        )
    if share := distorted_share(_first_read_late_ms(ok), ok.each(request_ttft_ms)):
        yield f"in {share:.1%} of the requests the first token was read with the second, and has its time"
    if client.clock == "process" and (share := distorted_share(lag_ms, gap_ms)):
        yield f"without kernel stamps, up to {np.nanmax(lag_ms):.1f} ms of lag is in {share:.0%} of requests"
    delay_ms, e2e_ms = ok.fact("send_delay_ms"), ok.each(request_e2e_ms)
    # Under a schedule the delay is inside the latency; in a closed loop it is load that was not offered.
    scheduled = ok.each(lambda r: (r.request_start_ns < r.request_sent_ns).astype(np.float64)) == 1
    first_ms = np.fmin(ok.each(request_ttft_ms), e2e_ms)
    if share := distorted_share(np.where(scheduled, delay_ms, 0), first_ms):
        yield (
            f"{share:.1%} of the requests went out late (by up to {np.nanmax(delay_ms[scheduled]):.1f} ms), "
            "which their latency includes"
        )
    waited_ms = ok.fact("upload_wait_ms")
    if share := distorted_share(waited_ms, first_ms):
        yield (
            f"{share:.1%} of the uploads waited for the client (up to {np.nanmax(waited_ms):.1f} ms), "
            "which their latency includes"
        )
    # The wait for a response that was left open is in the next request's delay, and is the server's doing.
    idle_ms = np.where(scheduled | (ok.total("left_open") > 0), 0, np.nan_to_num(delay_ms))
    if distorts(idle_ms.mean(), e2e_ms.mean()):
        yield f"sessions waited for it {idle_ms.sum() / (idle_ms + e2e_ms).sum():.0%} of the time"


def _span_ms(recording: Recording) -> Floats:
    first_ns, last_ns = latency.generating_ns(recording, recording.ok)
    return latency.per_request(recording.ok, (last_ns - first_ns) / NS_PER_MS)
