"""The points of a capacity search, planned one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from profile_generation.errors import UsageError
from profile_generation.settings.objectives import FEWEST_STEADY_SAMPLES, PER_TOKEN, parse_limit
from profile_generation.settings.settings import Settings
from profile_generation.settings.variants import Variant
from profile_generation.workload.dataset import Dataset, row_tokens
from profile_generation.workload.files import read_dataset
from profile_generation.workload.key import PointKey
from profile_generation.workload.points import (
    conversations_wanted,
    fixed_lengths,
    image_sizes,
    next_row,
    point_spec,
    with_advice,
)
from profile_generation.workload.replay import mean_rate
from profile_generation.workload.spec import PointSpec

#: How many times the fewest samples a percentile gets, so that one outlier does not decide it.
_SUPPORT = 2
#: The requests of each session that fall in a closed loop's ramp and drain, with some to spare.
_UNSTEADY_ROUNDS = 2.5
#: The most by which a probe is lengthened, as a factor.
_MOST_LENGTHENING = 64
#: An open loop's least size and length: a queue's waits are correlated, and a backlog takes time to show.
_FEWEST_ARRIVALS = 200
_LATENCIES_A_PROBE = 10
#: How much longer the probe that confirms a rate runs. A short one starts on an empty queue and flatters.
_CONFIRMING_LONGER = 6
_MOST_ARRIVALS = 100_000
_USUAL_PROBES = 16
#: The output length assumed where a data set decides it.
_SHORT_OUTPUT_TOKENS = 16


def requests_needed(s: Settings) -> int:
    """The requests that a probe needs to support every percentile asked for."""
    output = s.sharegpt_output_len or (s.random_output_len or 0) // 2 or _SHORT_OUTPUT_TOKENS
    gaps = max((output if s.dataset or s.random_lengths else s.completion_tokens[0]) - 1, 1)
    needs = [
        limit.samples_needed / (gaps if limit.metric in PER_TOKEN else 1) for limit in map(parse_limit, s.slo)
    ]
    return max(
        math.ceil(_SUPPORT * max(needs) / max(1 - s.cancel_rate, 0.1)), _SUPPORT * FEWEST_STEADY_SAMPLES
    )


class Probes:
    """Plans a search's probes. The same loads in the same order give the same ones, which resuming needs."""

    def __init__(
        self,
        variant: Variant,
        read: Callable[[Settings, int], Dataset] = read_dataset,
        sent: list[PointSpec] | None = None,
    ) -> None:
        """Searches that share a server share `sent`, the probes so far, so that none sends another's prompts."""
        s, self._read, self._sent = variant.settings, read, [] if sent is None else sent
        #: The fields of a `PointKey` that all probes share.
        self._shared = {**fixed_lengths(s)[0], **image_sizes(s)[0], "varied": variant.varied}
        rows = _USUAL_PROBES * (s.num_prompts or requests_needed(s)) + 4 * s.max_concurrency * s.test_round
        self._dataset = read(s, rows)
        self._file_has_more = len(self._dataset.rows) == rows
        self._variant = with_advice(variant, self._dataset)
        self._planned: list[PointSpec] = []
        #: The latest probe, with its count before any lengthening.
        self._latest: tuple[PointKey, int | None] | None = None
        #: By whether the loop is open, how many times as long as usual its probes have had to be.
        self._lengthening = {False: 1, True: 1}
        #: A timed trace's arrivals a second at speed 1. The search is then for its speed.
        self.trace_rate = mean_rate(self._dataset.trace) if self._dataset.timed else None
        if self._dataset.timed and not self.trace_rate:
            raise UsageError(
                f"all requests of {s.dataset} arrive at once, so no speed changes the load. Choose a longer stretch."
            )

    def bounds(self) -> list[PointSpec]:
        """The lowest and the highest concurrency. They size the engine, and need not be measured."""
        if self.trace_rate:  # every speed sends the same requests
            return [self._spec(self._replay(self._variant.settings.replay_speeds[0]), None, [])]
        specs: list[PointSpec] = []
        for concurrency in sorted({1, self._variant.settings.max_concurrency}):
            specs.append(self._spec(*self._closed(concurrency), specs))
        return specs

    def at_concurrency(self, concurrency: int) -> PointSpec:
        return self._add(*self._closed(concurrency))

    def at_rate(self, rate: float, typical_e2e_s: float) -> PointSpec:
        s, count = self._variant.settings, None
        if s.num_prompts is None and s.duration is None:
            waits_s = [limit.limit_ms / 1e3 for limit in map(parse_limit, s.slo) if limit.metric == "ttft"]
            arrivals = math.ceil(rate * _LATENCIES_A_PROBE * max([typical_e2e_s, *waits_s]))
            longer = _CONFIRMING_LONGER if any(spec.rate == rate for spec in self._planned) else 1
            count = max(requests_needed(s), min(max(arrivals, _FEWEST_ARRIVALS) * longer, _MOST_ARRIVALS))
        return self._add(PointKey(concurrency=self._cap(), rate=rate, **self._shared), count)

    def at_speed(self, speed: float) -> PointSpec:
        return self._add(self._replay(speed), None)

    def again(self, longer: int = 1) -> PointSpec | None:
        """The latest probe with fresh prompts, `longer` times as long. Later probes keep that length.
        None if it cannot be made so long."""
        assert self._latest
        is_open = self._latest[0].rate is not None
        before = self._lengthening[is_open]
        if before * longer > _MOST_LENGTHENING:
            return None
        self._lengthening[is_open] = before * longer
        try:
            return self._add(*self._latest)
        except UsageError:  # more requests than a point may have
            self._lengthening[is_open] = before
            return None

    def _replay(self, speed: float) -> PointKey:
        return PointKey(concurrency=self._cap(), replay_speed=speed, **self._shared)

    def _cap(self) -> int | None:
        s = self._variant.settings
        return s.max_concurrency if "max_concurrency" in s.given else None

    def _closed(self, concurrency: int) -> tuple[PointKey, int | None]:
        s, count = self._variant.settings, None
        if s.num_prompts:
            # With fewer, too few requests would run between ramp and drain.
            count = max(s.num_prompts, 3 * concurrency)
        elif s.duration is None:
            needed = requests_needed(s)
            with_ramps = math.ceil(needed / _SUPPORT + _UNSTEADY_ROUNDS * concurrency)
            count = max(needed, with_ramps, concurrency * s.test_round)
        return PointKey(concurrency=concurrency, **self._shared), count

    def _add(self, key: PointKey, count: int | None) -> PointSpec:
        self._latest = key, count
        self._planned.append(self._spec(key, count, self._sent))
        self._sent.append(self._planned[-1])
        return self._planned[-1]

    def _spec(self, key: PointKey, count: int | None, earlier: list[PointSpec]) -> PointSpec:
        s, longer = self._variant.settings, self._lengthening[key.rate is not None]
        if longer > 1:
            count = count and count * longer
            num_prompts, duration = (
                s.num_prompts and s.num_prompts * longer,
                s.duration and s.duration * longer,
            )
            s = replace(s, num_prompts=num_prompts, duration=duration)
        needed = next_row(s, earlier) + (count or conversations_wanted(s, key))
        if self._file_has_more and needed > len(self._dataset.rows):
            self._read_on(2 * needed)
        return point_spec(replace(self._variant, settings=s), key, self._dataset, earlier, count)

    def _read_on(self, wanted: int) -> None:
        """Read more rows, but none longer than the engine was sized for. The earlier ones stay in front."""
        longest = max(map(row_tokens, self._dataset.rows))
        rows = self._read(self._variant.settings, wanted).rows
        self._file_has_more = len(rows) == wanted
        self._dataset = replace(self._dataset, rows=[row for row in rows if row_tokens(row) <= longest])
