"""The stalls in a shimmed engine's own log of steps, and what each was spent on."""

import itertools
import statistics
from collections import Counter, defaultdict


def true_lost_ms(steps, cost):
    """The time lost in slow gaps, summed over requests: to `prefill`, `kv_cache` and, for freezes, `unexplained`.

    All of an evicted request's gap is the cache's. Reading its tokens again is a prefill to the others.
    """
    gaps = [
        (1e3 * (steps[end]["end"] - steps[begin]["end"]), request, begin + 1, end + 1)
        for request, indices in _token_steps(steps).items()
        for begin, end in itertools.pairwise(indices)
    ]
    typical_ms, lost_ms = statistics.median(gap[0] for gap in gaps), Counter()
    for gap_ms, request, begin, end in gaps:
        if gap_ms <= 2 * typical_ms:
            continue
        left_ms, within = gap_ms - typical_ms, steps[begin:end]
        if any(request in step["preempted"] for step in within):
            lost_ms["kv_cache"] += left_ms
            continue
        # A step that gave this request no token was spent on prompts alone.
        reading_ms = sum(step["prefill_tokens"] for step in within) * cost["PREFILL_MS"]
        reading_ms += sum(step["prefill_tokens"] > 0 for step in within[:-1]) * cost["STEP_MS"]
        lost_ms["prefill"] += min(reading_ms, left_ms)
        lost_ms["unexplained"] += max(left_ms - reading_ms, 0)
    return lost_ms


def share_error(attribution, truth_ms):
    """The most by which a cause's share is off. A stall that the machine added counts against it."""
    lost_ns = attribution.gaps.lost_ns.sum()
    return max(
        abs(taken_ns.sum() / lost_ns - truth_ms.get(cause, 0) / sum(truth_ms.values()))
        for cause, taken_ns in attribution.lost_ns.items()
    )


def _token_steps(steps):
    """For each request, the steps that gave it a token. SGLang also samples at a prompt's earlier pieces."""
    found, reading = defaultdict(list), set()
    for index, step in enumerate(steps):
        reading -= set(step["preempted"])
        for request in step["sampled"]:
            if request in reading and not step["decode_seqs"]:
                found[request].pop()
            found[request].append(index)
            (reading.discard if step["decode_seqs"] else reading.add)(request)
    return found
