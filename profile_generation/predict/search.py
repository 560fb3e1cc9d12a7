"""Settles the rules that the steps do not show, by replaying the measured points under each candidate."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from profile_generation.predict import rules
from profile_generation.predict.events import Events
from profile_generation.predict.limits import limited
from profile_generation.predict.load import Load
from profile_generation.predict.model import Engine
from profile_generation.predict.outcome import FIGURES, Outcome
from profile_generation.predict.simulate import simulate
from profile_generation.store.recording import Mask

_SCORED = (*FIGURES, "ttft.mean", "ttft.p75", "tpot.p90")
#: With 0, a burst of requests reaches the first step whole.
_INTAKES_MS = (0.1, 0.0, 2.0)
_LAUNCH_SHARE = 0.1
#: By this much a change that does no harm may raise the summed error of the points.
_NOISE = 0.03
#: Rules whose summed errors are this close cannot be told apart.
_TIE = 0.01


@dataclass(frozen=True, eq=False)
class Replay:
    """A measured repeat as a load, with the requests of it that entered its figures."""

    id: str
    load: Load
    counted: Mask
    measured: Outcome


class Search:
    def __init__(self, replays: Sequence[Replay], all_events: Sequence[Events], reported: set[str]) -> None:
        self._replays, self._events, self._reported = replays, all_events, reported
        self._tried: dict[Engine, tuple[float, list[Outcome]]] = {}

    def outcomes(self, engine: Engine) -> list[Outcome]:
        return self._try(engine)[1]

    def error(self, engine: Engine) -> float:
        """The sum over the points of their figures' mean error."""
        return self._try(engine)[0]

    def _try(self, engine: Engine) -> tuple[float, list[Outcome]]:
        if engine not in self._tried:
            outcomes = [simulate(engine, each.load, counted=each.counted) for each in self._replays]
            pairs = [
                (outcome.figure(name), each.measured.figure(name))
                for each, outcome in zip(self._replays, outcomes)
                for name in _SCORED
            ]
            self._tried[engine] = (
                sum(abs(math.log(a / b)) for a, b in pairs if a and b) / len(_SCORED),
                outcomes,
            )
        return self._tried[engine]

    def best(self, starts: Sequence[Engine]) -> tuple[Engine, list[Engine]]:
        """The engine that replays the run best, and those with other rules that do as well."""
        found = []
        for engine in starts:
            engine = min(self._admissions(engine), key=self.error)
            engine = min(self._cache_rules(engine), key=self.error)
            admissions = self._admissions(self._with_limits(engine))
            engine = min(admissions, key=self.error)
            intakes = [dataclasses.replace(engine, intake_ms=each) for each in _INTAKES_MS]
            engine = min(intakes, key=self.error)
            found += [engine, *self._cache_rules(engine), *admissions]
        best = min(found, key=self.error)
        close = [each for each in dict.fromkeys(found) if self.error(each) <= self.error(best) + _TIE]
        return best, [each for each in close if each.scheduler != best.scheduler]

    def _admissions(self, engine: Engine) -> list[Engine]:
        """Requests in lockstep do not show planning ahead. Most engines do it, so it comes first and wins a tie."""
        said = engine.scheduler.plans_ahead if "plans_ahead" in self._reported else None
        found = [
            engine.with_rules(plans_ahead=ahead, launch_share=share, company_steps=0)
            for ahead, share in ((True, 0.0), (True, _LAUNCH_SHARE), (False, 0.0))
            if said in (None, ahead)
        ]
        if engine.scheduler.mixed:
            return found
        # Replays would confound the patience with a limit, so it is read from the steps.
        waits = found[-1].with_rules(company_steps=rules.company_steps(self._events, engine.costs.request))
        return [waits] if self.error(waits) < self.error(found[-1]) / 2 else [*found, waits]

    def _cache_rules(self, engine: Engine) -> list[Engine]:
        """An engine that reports its cache's size does not say by which rule it fills it."""
        if "cache_size" not in self._reported:
            return [engine]
        return [engine.with_rules(cache_rule=rule) for rule in ("growing", "reserved", "peak")]

    def _with_limits(self, engine: Engine) -> Engine:
        """Add the limit that replays best, and then the other if refusals remain that it explains."""
        while candidates := limited(self._events, engine):
            best = min(candidates, key=self.error)
            if self.error(best) > self.error(engine) + _NOISE:
                break
            # Waits for a reported batch limit can look like a cache that is just as large, and changes no replay.
            if "max_sequences" in self._reported and self.error(best) == self.error(engine):
                break
            engine = best
        return engine
