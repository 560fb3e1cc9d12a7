"""Reads a file of whole requests: in its own order, or by its timestamps as a replay."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from profile_generation.errors import UsageError
from profile_generation.settings.checks import refuse
from profile_generation.settings.server_setup import api_of
from profile_generation.settings.settings import Settings
from profile_generation.settings.traffic import MAX_REQUESTS
from profile_generation.workload.dataset import Dataset, DatasetTurn, TracedRequest
from profile_generation.workload.datasets.bodies import LIMITS, TIMES, body_of, has_time
from profile_generation.workload.datasets.fields import field_name, named
from profile_generation.workload.datasets.for_engine import ForEngine
from profile_generation.workload.datasets.for_server import ForServer
from profile_generation.workload.datasets.origins import IDS, Origins
from profile_generation.workload.datasets.rows import Rows, by_reason
from profile_generation.workload.datasets.sampling import DEFAULT_OUTPUT_TOKENS, listed_fields
from profile_generation.workload.datasets.trace_clock import Clock, clock_of
from profile_generation.workload.datasets.trace_formats import DATES, Format

_FORMAT = Format("whole requests", "", "", "timestamp", "seconds")
#: The first rows, by which the unit of the times is judged.
_HEAD_ROWS = 200
#: Whole numbers that lie this far apart on average are taken for milliseconds.
_MILLISECOND_GAP = 20
#: Unix time in seconds has been above this since 2001.
_EPOCH_S = 10**9


class _Reader:
    """Turns rows into turns, and keeps count of what it left out."""

    def __init__(self, rows: Rows, settings: Settings, maker: ForServer | ForEngine) -> None:
        self.rows, self.settings, self._maker = rows, settings, maker
        self.notes: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self._unlimited, self._origins = 0, Origins(settings)
        #: The bare names of the fields that label a row, which nobody misses in its request.
        self._labels = {*IDS, field_name(settings.group_by or "").partition(".")[0]}

    def turn(self, number: int, row: Any) -> DatasetTurn | None:
        """None for a row that is skipped. Raises ValueError for one that cannot be sent."""
        s = self.settings
        body = body_of(row, api_of(s) if s.uses_server else None)
        if s.sharegpt_output_len:
            usual = "max_output_tokens" if body.api == "responses" else "max_tokens"
            names = [name for name in LIMITS if name in body.fields] or [usual]
            body.fields.update(dict.fromkeys(names, s.sharegpt_output_len))
            body.limit_tokens = s.sharegpt_output_len
        turn = self._maker.turn(body, s.max_prompt_tokens if "max_prompt_tokens" in s.given else math.inf)
        if turn is None:
            self.skipped[f"with a prompt over {s.max_prompt_tokens:,} tokens (--max-prompt-tokens)"] += 1
            return None
        self.notes.update(name for name in body.notes if field_name(name) not in self._labels)
        self._unlimited += body.limit_tokens is None
        return dataclasses.replace(turn, origin=self._origins.of(number, row))

    def bad_row(self, error: ValueError, offset: int | None = None) -> UsageError:
        """The error for the row at `offset`, or else for the one that was scanned last."""
        if offset is not None:
            next(at for at, _, _ in self.rows.scan() if at == offset)
        return UsageError(
            f"{self.settings.dataset}, {self.rows.where()}: {str(error).rstrip('.')}. Mend or remove the row, "
            "or send only each row's text with --dataset-name sharegpt."
        )

    def warnings(self) -> Iterator[tuple[str, str]]:
        s, path = self.settings, self.settings.dataset
        if self.skipped:
            yield "rows_skipped", f"{path}: skipped {self.skipped.total():,} rows: {by_reason(self.skipped)}."
        if self.notes:
            yield (
                "fields_dropped",
                f"{path}: these are no fields of a request that we know, and are not sent: "
                f"{listed_fields(self.notes)}. All that a row has under 'body' is sent.",
            )
        if self._maker.dropped:
            yield (
                "fields_dropped",
                f"{path}: the engine does not get {listed_fields(self._maker.dropped)}. A server would.",
            )
        if self._unlimited and not s.uses_server:
            yield (
                "default_output_length",
                f"{self._unlimited:,} rows of {path} have no length limit, which an engine needs, so they get "
                f"{DEFAULT_OUTPUT_TOKENS} tokens. Choose one for all rows with --output-len.",
            )


def read_requests(rows: Rows, settings: Settings, maker: ForServer | ForEngine, wanted: int) -> Dataset:
    """The first `wanted` rows, or the replay of those that have timestamps."""
    s, reader = settings, _Reader(rows, settings, maker)
    # A load that the user has chosen replaces the file's own.
    own_load = s.open_loop or "search" in s.given
    clock = None if own_load else _clock(rows)
    if clock:
        dataset = _replay(reader, clock)
    else:
        cause = "the flags set the load" if own_load else f"{s.dataset} has no timestamps"
        refuse(s, "replay_speed window", f"needs a replay, and {cause}. Leave it out")
        dataset = _in_order(reader, wanted)
    if not (dataset.rows or dataset.trace):
        empty = f"none is in --window {s.window}" if s.window else "it is empty"
        raise UsageError(f"{s.dataset} has no usable row: {by_reason(reader.skipped) or empty}.")
    dataset.warnings += reader.warnings()
    return dataset


def _in_order(reader: _Reader, wanted: int) -> Dataset:
    dataset, with_times = Dataset(), 0
    for number, (_, _, row) in enumerate(reader.rows.scan(), 1):
        try:
            turn = reader.turn(number, row)
        except ValueError as error:
            raise reader.bad_row(error) from None
        if turn:
            dataset.rows.append([turn])
            with_times += has_time(row)
        if len(dataset.rows) == wanted:
            break
    if with_times:
        message = (
            f"{reader.settings.dataset}: the timestamps of {with_times:,} rows are not used. A replay needs "
            "one in every row, and neither --rate nor --search."
        )
        dataset.warnings.append(("fields_dropped", message))
    return dataset


def _time_fields(row: Any) -> dict[str, Any]:
    fields = named(row) if isinstance(row, dict) else {}
    return {name: fields[name] for name in TIMES if fields.get(name) not in (None, "")}


def _clock(rows: Rows) -> Clock | None:
    head = [_time_fields(row) for _, _, row in itertools.islice(rows.scan(), _HEAD_ROWS)]
    clock = clock_of(_FORMAT, head := [fields for fields in head if fields])
    if clock is None or clock.unit == DATES or clock.guess or field_name(clock.field) != _FORMAT.time:
        return clock
    with contextlib.suppress(ValueError):  # reading the rows will name the line
        values = [clock.read_ns(fields) / 1e9 for fields in head]
        if values[0] >= _EPOCH_S:
            return clock
        gap = (max(values) - min(values)) / max(len(values) - 1, 1)
        if gap >= _MILLISECOND_GAP and all(value == round(value) for value in values):
            return dataclasses.replace(clock, unit="milliseconds", guess="they are whole and far apart")
    return dataclasses.replace(clock, guess="they have fractions or lie close together")


def _replay(reader: _Reader, clock: Clock) -> Dataset:
    s, dataset = reader.settings, Dataset()
    _refuse_flags(s)
    count = s.num_prompts if "num_prompts" in s.given and s.num_prompts else MAX_REQUESTS + 1
    span_s, first_ns = (s.duration or math.inf) * max(s.replay_speeds), 0
    for time_ns, offset, length, number in _by_time(reader, clock):
        if len(dataset.trace) == count or (dataset.trace and (time_ns - first_ns) / 1e9 >= span_s):
            break
        try:
            turn = reader.turn(number, reader.rows.read(offset, length))
        except ValueError as error:
            raise reader.bad_row(error, offset) from None
        if turn:
            first_ns = first_ns if dataset.trace else time_ns
            start_s = (time_ns - first_ns) / 1e9
            dataset.trace.append(
                TracedRequest(start_s, turn.prompt_tokens, turn.output_tokens, turn=turn, origin=turn.origin)
            )
    _describe(dataset, s, clock)
    return dataset


def _refuse_flags(s: Settings) -> None:
    reason = f"has no effect on a replay: {s.dataset} gives the times. Leave it out"
    refuse(s, "test_round" + (" stagger" if s.stagger else ""), reason)
    if s.command == "capacity":
        refuse(s, "duration", "would give each speed other requests. Choose a stretch with --window or -n")


def _by_time(reader: _Reader, clock: Clock) -> Iterator[tuple[int, int, int, int]]:
    """The time, offset, length and number of each row in --window, by time. A log is written as requests end."""
    places = array("q")
    for number, (offset, length, row) in enumerate(reader.rows.scan(), 1):
        try:
            places.extend((clock.read_ns(_time_fields(row)), offset, length, number))
        except ValueError as error:
            raise reader.bad_row(error) from None
        except OverflowError:
            raise reader.bad_row(ValueError(f"its {clock.field} is too large for {clock.unit}")) from None
    table = np.frombuffer(places, np.int64).reshape(-1, 4)
    since_s, (begin_s, end_s) = (table[:, 0] - table[:, 0].min()) / 1e9, reader.settings.window_s
    table = table[(begin_s <= since_s) & (since_s < end_s)]
    for index in np.argsort(table[:, 0], kind="stable"):
        yield tuple(table[index].tolist())


def _describe(dataset: Dataset, s: Settings, clock: Clock) -> None:
    unit = "as dates" if clock.unit == DATES else f"in {clock.unit}"
    unit += f" (a guess: {clock.guess})" if clock.guess else ""
    dataset.understood, count = f"{_FORMAT.name}, times {unit}", len(dataset.trace)
    if clock.guess and count and (span_s := dataset.trace[-1].start_s):
        message = (
            f"{s.dataset}: its times are taken to be {unit}, which makes {(count - 1) / span_s:,.4g} requests "
            "a second. To state the unit, rename the field to timestamp_s or timestamp_ms."
        )
        dataset.warnings.append(("time_unit_guessed", message))
    if "num_prompts" in s.given and count < (s.num_prompts or 0):
        message = f"{s.dataset} has {count:,} usable rows, fewer than the {s.num_prompts:,} of -n."
        dataset.warnings.append(("dataset_short", message))
    replays = s.repeat * len(s.replay_speeds) * len(s.concurrency)
    if (s.url or s.reuse_engine) and (replays > 1 or s.vary or s.variants or s.command == "capacity"):
        message = (
            f"Each replay sends the same requests of {s.dataset}, so a prefix cache would flatter all but the "
            "first. Turn that cache off, or give each point its own server with --server-cmd."
        )
        dataset.warnings.append(("prompts_reused", message))
