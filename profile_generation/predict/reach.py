"""How far a load lies from all that was measured, and what the run cannot tell of it at all."""

from __future__ import annotations

import numpy as np

from profile_generation.predict.cache import cache_need
from profile_generation.predict.load import Lengths, Load
from profile_generation.predict.model import Model
from profile_generation.predict.prediction import Reason
from profile_generation.store.recording import Floats

#: Lengths or loads within this factor count as the same.
_SAME = 1.1
#: The share of overlapping requests from which a load's figures rest on them, and from which a point shows them.
_OVERLAP_TELLS, _OVERLAP_SHOWS = 0.05, 0.2


def _spans(lengths: Lengths) -> dict[str, tuple[float, float]]:
    """The least and the most of each length. A few strays among many say little, either way."""
    arrays = {
        "prompt_tokens": lengths.prompt_tokens,
        "context_tokens": lengths.prompt_tokens + lengths.output_tokens,
    }
    return {
        name: (float(np.percentile(each, 1)), float(np.percentile(each, 99))) for name, each in arrays.items()
    }


def beyond(model: Model, load: Load, in_flight: float | None) -> dict[str, float]:
    """See `Prediction.beyond`."""
    asked, parts = _spans(load.lengths), [_spans(each.load.lengths) for each in model.points]
    known = {
        name: (min(each[name][0] for each in parts), max(each[name][1] for each in parts)) for name in asked
    }
    if load.lengths is model.lengths:
        asked = {}
    # A closed loop is as large as its sessions, though ramp and drain lower the mean in flight.
    loads = [_size(each.load, each.measured.in_flight) for each in model.points]
    if size := _size(load, in_flight):
        asked["in_flight"], known["in_flight"] = (size, size), (min(loads), max(loads))
    found = {}
    for name, (least, most) in asked.items():
        if most > known[name][1] * _SAME:
            found[name] = most / known[name][1]
        elif least < known[name][0] / _SAME and most < known[name][0]:
            found[name] = least / known[name][0]
    return found


def overlap_unseen(model: Model, overlapping: float) -> bool:
    """Whether a load's prompts come during others' replies, while those of the run did not.

    Sessions in lockstep show neither what a prompt waits for, nor whether its time holds up the others. A delay
    outside the engine looks the same as a prefill there.
    """
    seen = max(each.measured.overlapping for each in model.points)
    return overlapping >= _OVERLAP_TELLS and seen < min(_OVERLAP_SHOWS, overlapping / 2)


def place(load: Load, in_flight: float) -> Floats:
    """Where a load lies, in doublings of its size and of its lengths."""
    lengths = load.lengths
    return np.log2([_size(load, in_flight), lengths.prompt_tokens.mean(), lengths.output_tokens.mean()])


def _size(load: Load, in_flight: float | None) -> float:
    if load.open_loop:
        return max(in_flight, 1.0) if in_flight else 0.0
    return float(min(load.concurrency or 1, load.most_requests or np.inf))


def _only_batch(model: Model) -> float | None:
    """The size of the run's batches, if all are alike. A step's fixed cost then looks like that of its requests."""
    sizes = [_size(each.load, each.measured.in_flight) for each in model.points]
    if max(*sizes, *(each.replayed.peaks["sequences"] for each in model.points)) <= 1:
        return 1
    arrays = (np.array(sizes), model.lengths.prompt_tokens, model.lengths.output_tokens)
    alike = all(each.max() <= each.min() * _SAME for each in arrays)
    return max(sizes) if alike and not any(each.load.open_loop for each in model.points) else None


def _is_batch_of(size: float, load: Load) -> bool:
    if load.open_loop:
        return load.concurrency == size == 1
    return size / _SAME <= _size(load, None) <= size * _SAME


def unknowable(model: Model, load: Load) -> Reason | None:
    known, asked, rules = model.lengths, load.lengths, model.engine.scheduler
    shortest, longest = known.prompt_tokens.min(), known.prompt_tokens.max()
    least, most = _spans(asked)["prompt_tokens"]
    if longest <= shortest * _SAME and not shortest / _SAME <= least <= most <= longest * _SAME:
        return "prompt_length"
    if known.output_tokens.max() == 1 < asked.output_tokens.max():
        return "output_length"
    if (only := _only_batch(model)) and not _is_batch_of(only, load):
        return "batching"
    largest = int((asked.prompt_tokens + asked.output_tokens).max())
    if rules.cache_size and largest > (known.prompt_tokens + known.output_tokens).max():
        return "too_large" if cache_need(rules.cache_rule, [(0, largest)]) > rules.cache_size else None
    return None
