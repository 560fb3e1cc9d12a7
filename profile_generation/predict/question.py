"""What `predict` was asked: its flags, any trace, and the load that each point stands for."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from profile_generation.errors import UsageError
from profile_generation.predict.bands import predict
from profile_generation.predict.load import Lengths, Load
from profile_generation.predict.model import FittedPoint, Model
from profile_generation.settings.checks import refuse
from profile_generation.settings.grid import MAX_SESSIONS
from profile_generation.settings.objectives import Limit, parse_limit
from profile_generation.settings.settings import Settings, parse_value
from profile_generation.store.recording import Floats
from profile_generation.store.schema.run import Run
from profile_generation.workload.dataset import Dataset
from profile_generation.workload.datasets.rows import open_rows
from profile_generation.workload.datasets.traces import is_trace, read_trace
from profile_generation.workload.key import PointKey
from profile_generation.workload.replay import mean_rate

#: A simulation holds every request in memory, and is run several times.
MOST_REQUESTS = 200_000
#: A longer point tells nothing more, so one whose size no flag gives is cut to this.
_MOST_UNASKED = 20_000
_MOST_POINTS = 1000
#: The size of an open loop where neither the flags nor the run give one.
_ARRIVALS = 1000
#: The rows that are read of a trace without times, as `throughput` does.
_ROWS = 5000
_ENDS = frozenset({"num_prompts", "duration", "test_round"})


@dataclass(frozen=True, eq=False)
class Question:
    #: `given` holds only the user's flags, though some values are the run's.
    settings: Settings
    #: Empty without a trace.
    dataset: Dataset
    trace_lengths: Lengths | None = None
    trace_starts_s: Floats | None = None

    @property
    def limits(self) -> list[Limit]:
        return [parse_limit(text) for text in self.settings.slo]

    @property
    def trace_rate(self) -> float | None:
        """A timed trace's arrivals a second at speed 1."""
        return mean_rate(self.dataset.trace) if self.dataset.timed else None

    @property
    def target_rate(self) -> float | None:
        """Unless it is given, a timed trace's at its highest speed."""
        s = self.settings
        return s.target_rate or (self.trace_rate and self.trace_rate * max(s.replay_speeds))

    @property
    def names_loads(self) -> bool:
        """Whether the flags ask for points, and not only for a capacity."""
        return not self.settings.slo or bool(self.settings.given & {"concurrency", "rate", "replay_speed"})

    def shapes(self, model: Model | None) -> list[PointKey]:
        """A key without lengths stands for the trace's, or for those of the run's own requests."""
        s = self.settings
        if "prompt_tokens" in s.given:
            return [
                PointKey(prompt_tokens=prompt, completion_tokens=output)
                for prompt, output in zip(s.prompt_tokens, s.completion_tokens)
            ]
        if model and not self.trace_lengths:
            prompts, outputs = model.lengths.prompt_tokens, model.lengths.output_tokens
            if not (np.ptp(prompts) or np.ptp(outputs)):
                return [PointKey(prompt_tokens=int(prompts[0]), completion_tokens=int(outputs[0]))]
        return [PointKey()]

    def keys(self, model: Model | None) -> list[PointKey]:
        """In the order of a measured grid. Without a load, the powers of two up to twice the highest measured."""
        s = self.settings
        caps: list[int | None] = [None]
        if "concurrency" in s.given:
            caps = list(s.concurrency)
        elif not (s.rate or self.dataset.timed):
            most = max(map(sessions_of, model.points)) if model else 1
            caps = [2**power for power in range(int(math.log2(most)) + 2)]
        speeds = s.replay_speeds if self.dataset.timed else [None]
        return [
            PointKey(concurrency=cap, rate=rate, replay_speed=speed, **_lengths_of(shape))
            for cap, rate, speed, shape in itertools.product(
                caps, s.rate or [None], speeds, self.shapes(model)
            )
        ]

    def lengths(self, key: PointKey, model: Model) -> Lengths:
        if "prompt_tokens" in self.settings.given and key.prompt_tokens and key.completion_tokens:
            return Lengths.fixed(key.prompt_tokens, key.completion_tokens)
        return self.trace_lengths or model.lengths

    def load(self, key: PointKey, model: Model, requests: int | None = None) -> Load:
        """The point as it would be measured. A search gives `requests`, which only the user's flags override."""
        s, lengths = self.settings, self.lengths(key, model)
        if self.trace_starts_s is not None:
            starts_s = self.trace_starts_s / (key.replay_speed or 1)
            kept = np.flatnonzero(starts_s < (s.duration or math.inf))
            return Load(lengths.take(kept), key.concurrency, starts_s=starts_s[kept])
        count, duration_s = s.num_prompts, s.duration
        rounds = (key.concurrency or 1) * s.test_round
        if requests and not s.given & _ENDS:
            count, duration_s = requests, None
        elif not (count or duration_s):
            count = len(self.dataset.trace) or (_ARRIVALS if key.rate else rounds)
        elif count and "num_prompts" not in s.given and not key.rate:
            count = max(count, rounds)  # the run's own count may not fill more sessions than it had
        burstiness = {"poisson": 1.0, "constant": math.inf, "gamma": s.burstiness}[s.arrival]
        load = Load(
            lengths,
            key.concurrency,
            key.rate,
            burstiness,
            requests=count,
            duration_s=duration_s,
            in_order=bool(self.dataset.trace),
        )
        served = max(point.measured.rates.get("requests_per_s", 0) for point in model.points)
        expected = load.most_requests or math.ceil(served * (duration_s or 0))
        if s.given & _ENDS:
            _check_size(expected)
        elif expected > _MOST_UNASKED:
            load = dataclasses.replace(load, requests=max(_MOST_UNASKED, 2 * (key.concurrency or 0)))
        if key.rate or not s.stagger:
            return load
        return dataclasses.replace(load, stagger_s=_stagger_s(s.stagger, load, model))


def sessions_of(point: FittedPoint) -> int:
    """A fitted point's concurrency, or for an open loop the mean number of requests in flight."""
    load = point.load
    return max(round(point.measured.in_flight), 1) if load.open_loop else load.concurrency or 1


def _lengths_of(key: PointKey) -> dict[str, Any]:
    return {"prompt_tokens": key.prompt_tokens, "completion_tokens": key.completion_tokens}


def _stagger_s(stagger: float | str, load: Load, model: Model) -> float:
    """Under "auto", the time of a warm-up round's median request."""
    if not isinstance(stagger, str):
        return stagger
    warmup = dataclasses.replace(load, requests=load.concurrency, duration_s=None)
    found = predict(model, warmup, ("e2e.p50",), most_runs=1).figures.get("e2e.p50")
    return found.value / 1e3 if found else 0.0


def _check_size(requests: int) -> None:
    if requests > MOST_REQUESTS:
        raise UsageError(
            f"a point would have {requests:,} requests, and predict simulates at most {MOST_REQUESTS:,}. "
            "Ask for fewer with -n or --duration, or for a part of a trace with --window."
        )


def question_of(run: Run, raw: Mapping[str, Any]) -> Question:
    """From the flags' raw values. What ends a point, and how its sessions start, default to the run's."""
    given = {name: parse_value(name, value) for name, value in raw.items() if value is not None}
    own = {} if "dataset" in given else _own_load(run, given)
    if "search" not in given and ("target_rate" in given or "rate" in given):
        own["search"] = "rate"
    s = Settings(**(own | given), command="throughput", given=frozenset(given))
    if s.given & {"dataset", "prompt_tokens"} and any(point.image_size for point in run.points):
        raise UsageError("-pt or a TRACE would leave out the run's images. Predict with its own lengths.")
    dataset = _read_trace(s) if s.dataset else Dataset()
    _check(s, dataset)
    if not dataset.trace:
        return Question(s, dataset)
    _check_size(len(dataset.trace))
    prompts, outputs = np.array([(each.prompt_tokens, each.output_tokens) for each in dataset.trace]).T
    starts_s = np.array([each.start_s for each in dataset.trace], float) if dataset.timed else None
    return Question(s, dataset, Lengths(prompts, outputs), starts_s)


def _own_load(run: Run, given: Mapping[str, Any]) -> dict[str, Any]:
    names = {"stagger"} if given.keys() & _ENDS else {"stagger", *_ENDS}
    if run.settings.get("duration") and "num_prompts" not in run.given:
        names.discard("num_prompts")
    if "arrival" not in given:
        names |= {"arrival", "burstiness"}
    own = {name: parse_value(name, run.settings[name]) for name in names if run.settings.get(name)}
    # A capacity is a load that can be kept up, so its sessions start apart, as those of `capacity` do.
    return own | ({"stagger": "auto"} if "slo" in given and "concurrency" not in given else {})


def _read_trace(s: Settings) -> Dataset:
    assert s.dataset
    if not os.path.isdir(s.dataset):
        with open_rows(s.dataset) as rows:
            dataset = read_trace(rows, s, s.num_prompts or _ROWS) if is_trace(rows) else None
        if dataset and not dataset.chained:
            return dataset
    raise UsageError(
        f"{s.dataset} is not a trace of separate requests with their lengths, such as Mooncake's or Azure's. "
        "predict takes one run, and no texts or agentic sessions: measure those with `throughput`, and predict "
        "from that run."
    )


def _check(s: Settings, dataset: Dataset) -> None:
    if s.dataset:
        refuse(s, "prompt_tokens completion_tokens", "has no effect: TRACE gives the lengths. Leave it out")
        refuse(s, "test_round", "has no effect: TRACE gives the requests. Use -n or --duration")
    else:
        refuse(s, "replay_speed window scale_lengths max_prompt_tokens", "needs a TRACE after RUN")
    counts = [
        len(getattr(s, name)) if name in s.given else 0 for name in ("prompt_tokens", "completion_tokens")
    ]
    if counts[0] != counts[1]:
        raise UsageError(
            f"-pt has {counts[0]} values and -ct has {counts[1]}. They pair by position, so give equally many, "
            "or neither for the run's own lengths."
        )
    if not s.slo:
        needs = "needs an objective, such as --slo 'ttft.p95<=500ms'"
        refuse(s, "target_rate search max_concurrency max_rate gpu_hour_price server_gpus", needs)
    if dataset.timed and s.slo:
        refuse(s, "search", "does not apply: for a timed trace, the capacity is a speed")
        refuse(s, "duration", "would give each speed other requests. Choose a stretch with --window or -n")
        if not mean_rate(dataset.trace):
            raise UsageError(f"all requests of {s.dataset} arrive at once. Choose a longer stretch.")
    if s.open_loop:
        refuse(s, "test_round stagger", "has no effect on arrivals at a rate. Leave it out")
    elif not dataset.timed:
        refuse(s, "arrival burstiness max_rate", "needs --rate or --search rate")
    if s.arrival != "gamma":
        refuse(s, "burstiness", "needs --arrival gamma")
    if s.given & {"num_prompts", "duration"}:
        refuse(s, "test_round", "has no effect where -n or --duration ends a point. Leave one out")
    if max(*s.concurrency, s.max_concurrency) > MAX_SESSIONS:
        raise UsageError(f"predict simulates at most {MAX_SESSIONS:,} sessions. Ask for fewer.")
    axes = (name for name in ("concurrency", "rate", "prompt_tokens") if name in s.given)
    if (points := math.prod(len(getattr(s, name)) for name in axes) * len(s.replay_speeds)) > _MOST_POINTS:
        raise UsageError(f"that is {points:,} points, and the limit is {_MOST_POINTS:,}. Ask for fewer.")
