"""Latency and throughput, as docs/metrics.md defines them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from profile_generation.protocol.recorder import CANCELLED, FAILED
from profile_generation.store.recording import Floats, Ints, Mask, Recording
from profile_generation.store.schema.latency import Distribution, Metrics

NS_PER_MS = 1e6
NS_PER_S = 1e9


def timed_by_token(recording: Recording) -> Mask:
    """The requests whose chunks say when their tokens were made."""
    return recording.ok & recording.streamed & np.not_equal(recording.fact("buffered"), 1)


def request_ttft_ms(recording: Recording) -> Floats:
    """Each request's time to its first token. As in the next two, a request that has none gets NaN."""
    which = timed_by_token(recording)
    first_ns = recording.chunk_ns[recording.first_chunk[which]]
    return per_request(which, (first_ns - recording.request_start_ns[which]) / NS_PER_MS)


def request_e2e_ms(recording: Recording) -> Floats:
    which = recording.ok
    last_ns = recording.chunk_ns[recording.last_chunk[which]]
    return per_request(which, (last_ns - recording.request_start_ns[which]) / NS_PER_MS)


def request_tpot_ms(recording: Recording) -> Floats:
    which = timed_by_token(recording) & (recording.request_chunks > 1)
    first, last = recording.first_chunk[which], recording.last_chunk[which]
    later_tokens = recording.request_output_tokens[which] - recording.chunk_tokens[first]
    return per_request(
        which, (recording.chunk_ns[last] - recording.chunk_ns[first]) / NS_PER_MS / later_tokens
    )


def first_answer_ms(recordings: Sequence[Recording]) -> Floats:
    """Each request's time to the first token of its answer. A reply without reasoning answers at once."""
    # Where the prompt opens the reasoning, a reply without the closing tag has never left it.
    opens_unseen = any("reasoning_unopened" in recording.facts for recording in recordings)
    parts = [
        np.where(
            timed_by_token(each) & (opens_unseen | (each.fact("reasoned") == 1)),
            each.fact("first_answer_ms"),
            request_ttft_ms(each),
        )
        for each in recordings
    ]
    return np.concatenate([np.empty(0), *parts])


def per_request(which: Mask, values: Floats) -> Floats:
    """`values` at the chosen requests, and NaN at the others."""
    everyone = np.full(len(which), np.nan)
    everyone[which] = values
    return everyone


def generating_ns(recording: Recording, which: Mask | Ints) -> tuple[Ints, Ints]:
    """When the first and the last chunk of each chosen request arrived."""
    return recording.chunk_ns[recording.first_chunk[which]], recording.chunk_ns[recording.last_chunk[which]]


def chunks_with_gap(recording: Recording, requests: Mask | None = None) -> Mask:
    """The chunks that follow another of the same request, of all requests or of those chosen."""
    which = timed_by_token(recording) if requests is None else timed_by_token(recording) & requests
    chunks = np.repeat(which, recording.request_chunks)
    chunks[recording.first_chunk[which]] = False
    return chunks


def chunk_gap_ms(recording: Recording, requests: Mask | None = None) -> Floats:
    """The gap before each of `chunks_with_gap`."""
    return np.diff(recording.chunk_ns)[chunks_with_gap(recording, requests)[1:]] / NS_PER_MS


def itl_ms(recording: Recording, requests: Mask | None = None) -> Floats:
    """For each token of `chunks_with_gap`, its even share of the gap before its chunk."""
    tokens = recording.chunk_tokens[chunks_with_gap(recording, requests)]
    gaps = chunk_gap_ms(recording, requests)
    return gaps if tokens.max(initial=1) == 1 else np.repeat(gaps / tokens, tokens)


def window_ns(recording: Recording) -> tuple[int, int] | None:
    """The measured window: from the first start to the last token of the requests that succeeded."""
    if not recording.ok.any():
        return None
    last_ns = recording.chunk_ns[recording.last_chunk[recording.ok]]
    return int(recording.request_start_ns[recording.ok].min()), int(last_ns.max())


def peak_overlap(begin_ns: Ints, end_ns: Ints) -> int:
    """The most half-open intervals that hold one moment."""
    begins = np.sort(begin_ns)
    ended = np.searchsorted(np.sort(end_ns), begins, side="right")
    return int((np.arange(1, len(begins) + 1) - ended).max(initial=0))


def distribution(values: Floats) -> Distribution:
    """The mean and the percentiles of the values, leaving out those that are NaN."""
    known = values[~np.isnan(values)]
    if not len(known):
        return Distribution()
    mean = float(known.mean())
    known.sort()  # faster than the partial sorts that numpy.percentile would make
    percentiles = {f"p{percent}": _percentile_of_sorted(known, percent) for percent in (50, 75, 90, 95, 99)}
    return Distribution(count=len(known), mean=mean, min=float(known[0]), max=float(known[-1]), **percentiles)


def too_few(distribution: Distribution, percent: float) -> bool:
    """Whether there are too few samples for this percentile: p99 takes 100, p95 20 and the median 2."""
    return 0 < distribution.count * (100 - percent) < 100


def _percentile_of_sorted(values: Floats, percent: float) -> float:
    """Rounds as numpy does, step for step, so that numpy and pandas give the same bits."""
    below, share = divmod((len(values) - 1) * (percent / 100), 1)
    low, high = values[int(below)], values[min(int(below) + 1, len(values) - 1)]
    return float(low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share))


#: The samples behind each distribution of `Metrics`.
SAMPLES: dict[str, Callable[[Recording], Floats]] = {
    "ttft_ms": request_ttft_ms,
    "itl_ms": itl_ms,
    "chunk_gap_ms": chunk_gap_ms,
    "tpot_ms": request_tpot_ms,
    "e2e_ms": request_e2e_ms,
}


def pooled(name: str, recordings: Sequence[Recording]) -> Floats:
    parts = [SAMPLES[name](recording) for recording in recordings]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0), *parts])


def metrics(recordings: Sequence[Recording]) -> Metrics:
    """The metrics of all repeats together. Rates divide the summed counts by the summed windows."""
    if not recordings:
        return Metrics()
    failures = Counter(str(c) for r in recordings for c in r.request_cause[r.request_outcome == FAILED])
    requests_ok = sum(int(r.ok.sum()) for r in recordings)
    found = Metrics(
        requests_ok=requests_ok,
        requests_failed=failures.total(),
        requests_cancelled=sum(int((r.request_outcome == CANCELLED).sum()) for r in recordings),
        failures=dict(failures.most_common()),
    )
    if not requests_ok:
        return found
    for name in SAMPLES:
        setattr(found, name, distribution(pooled(name, recordings)))
    if reasoned := sum(
        int((r.fact("reasoned")[r.ok] == 1).sum()) for r in recordings if "reasoned" in r.facts
    ):
        found.requests_reasoned, found.first_answer_ms = reasoned, distribution(first_answer_ms(recordings))
    found.input_tokens = sum(int(r.request_prompt_tokens[r.ok].sum()) for r in recordings)
    found.output_tokens = sum(int(r.request_output_tokens[r.ok].sum()) for r in recordings)
    found.tokens_per_chunk = found.output_tokens / sum(int(r.request_chunks[r.ok].sum()) for r in recordings)
    found.peak_concurrency = max(peak_overlap(r.request_sent_ns, r.request_end_ns) for r in recordings)
    duration_s = sum(end - begin for begin, end in filter(None, map(window_ns, recordings))) / NS_PER_S
    if duration_s > 0:
        found.duration_s = duration_s
        found.output_tok_per_s = found.output_tokens / duration_s
        found.total_tok_per_s = (found.input_tokens + found.output_tokens) / duration_s
        found.requests_per_s = requests_ok / duration_s
        e2e_ms = pooled("e2e_ms", recordings)
        tokens = np.concatenate([r.request_output_tokens for r in recordings])
        found.request_output_tok_per_s = distribution(tokens[e2e_ms > 0] / e2e_ms[e2e_ms > 0] * 1e3).mean
    return found
