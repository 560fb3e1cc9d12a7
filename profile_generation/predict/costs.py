"""Fits what steps cost, on their relative error and with every measured point weighing the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profile_generation.predict.model import KNEES, Costs
from profile_generation.predict.nnls import nnls
from profile_generation.predict.steps import Steps
from profile_generation.store.recording import Floats

_PLAIN = ("step", "sequence", "context_token", "prefill", "prompt_token", "request")
#: Each of these is taken only if it explains something. One that fitted noise would spoil other lengths.
_OPTIONAL = (
    *("prompt", "attention", "padded_context_token", "padded_token", "padded_square", *KNEES),
    *("join_sequence", "join_token", "leave_sequence", "leave_token"),
)
_TERMS = (*_PLAIN, *_OPTIONAL)
_LEAST_GAIN = 0.03
#: A relative error above this counts in proportion, not squared, so that a freeze does not bend the fit.
_OUTLIER = 0.3
_ROUNDS = 4
#: The weight of the first steps of a burst, whose time includes the server's taking in all its requests.
_BURST_TRUST = 0.05
#: A point with about this few steps of a kind weighs half.
_FEW_STEPS = 3


@dataclass(frozen=True)
class CostFit:
    costs: Costs
    #: The mean loss over single events, which does not depend on how they were joined.
    loss: float
    steps: int
    median_error: float


def _costs(values: Floats) -> Costs:
    found = dict(zip(_TERMS, values.tolist()))
    named = {name: value for name, value in found.items() if isinstance(name, str)}
    return Costs(**named, past_knees=tuple(found[knee] for knee in KNEES))


_UNITS = [_costs(row) for row in np.eye(len(_TERMS))]


@dataclass(frozen=True)
class _Rows:
    design: Floats
    duration_ms: Floats
    weight: Floats

    def errors(self, values: Floats) -> Floats:
        return np.abs(np.log(np.maximum(self.design @ values, 1e-6) / self.duration_ms))

    def loss(self, values: Floats) -> float:
        errors = self.errors(values)
        return float(self.weight @ np.where(errors < _OUTLIER, errors**2, _OUTLIER * (2 * errors - _OUTLIER)))

    def solve(self, columns: list[int], start: Floats | None = None, rounds: int = _ROUNDS) -> Floats:
        """Errors are divided by the prediction. Dividing by the measurement would favour the quick steps."""
        values, design = start, self.design[:, columns]
        for _ in range(rounds):
            expected_ms = self.duration_ms if values is None else np.maximum(self.design @ values, 1e-6)
            error = np.abs(self.duration_ms / expected_ms - 1)
            scale = np.sqrt(self.weight * _OUTLIER / np.maximum(error, _OUTLIER)) / expected_ms
            values = np.zeros(len(_TERMS))
            values[columns] = nnls(design * scale[:, None], self.duration_ms * scale)
        assert values is not None
        return values


def _rows(all_steps: Sequence[Steps], designs: Sequence[Floats], join: bool) -> _Rows:
    parts = []
    for steps, design in zip(all_steps, designs):
        starts = np.flatnonzero(~steps.joined) if join else np.arange(len(design))
        columns = (design, steps.duration_ms, steps.events.blurred * 1, steps.burst * 1, np.ones(len(design)))
        design, duration_ms, blurred, burst, weight = (np.add.reduceat(each, starts) for each in columns)
        trust = np.where(burst, _BURST_TRUST, 1)
        good = (blurred == 0) & (duration_ms > 0) & np.isfinite(duration_ms) & design.any(axis=1)
        # Steps with prompts are few, and set the first-token time, so they weigh as much as the others.
        prefills = design[:, _TERMS.index("prefill")] > 0
        for kind in (good & prefills, good & ~prefills):
            share = weight[kind] / (weight[kind].sum() + _FEW_STEPS)
            parts.append((design[kind], duration_ms[kind], share * trust[kind]))
    return _Rows(*(np.concatenate(column) for column in zip(*parts)))


def fit_costs(all_steps: Sequence[Steps], choose_terms: bool = True) -> CostFit | None:
    """None if no step could be timed. Without `choose_terms` all are used, which is quicker."""
    designs = [np.column_stack([steps.priced_ms(unit) for unit in _UNITS]) for steps in all_steps]
    rows = _rows(all_steps, designs, join=True)
    if not len(rows.weight):
        return None
    columns = list(range(len(_TERMS)))
    values = rows.solve(columns)
    if choose_terms:
        # Drop optional terms, the least useful first, while the fit stays nearly as good as with all.
        allowed = rows.loss(values) * (1 + _LEAST_GAIN) + 1e-6

        def without(term: int) -> Floats:
            return rows.solve([each for each in columns if each != term], values, rounds=1)

        columns = [each for each in columns if each < len(_PLAIN) or values[each]]
        for term in sorted(columns[len(_PLAIN) :], key=lambda each: rows.loss(without(each))):
            if rows.loss(trial := without(term)) <= allowed:
                values = trial
                columns.remove(term)
        values = rows.solve(columns, values, rounds=2)
    single = _rows(all_steps, designs, join=False)
    errors = single.errors(values)
    return CostFit(_costs(values), single.loss(values), len(errors), float(np.median(errors)))
