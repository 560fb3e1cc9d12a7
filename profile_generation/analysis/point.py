"""A point's status and figures, from its repeats and their files."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from profile_generation.analysis import (
    answer,
    client,
    cost,
    energy,
    engine_facts,
    explain,
    groups,
    health,
    host,
    images,
    latency,
    memory,
    repeats,
    traffic,
    validity,
    worker_lag,
)
from profile_generation.analysis.explain import first_token
from profile_generation.analysis.point_data import Measured, PointData
from profile_generation.backends.table import spelled
from profile_generation.errors import UsageError, kind_and_place
from profile_generation.settings.config import settings_of
from profile_generation.settings.groups import BY_LENGTH
from profile_generation.settings.variants import expand
from profile_generation.store.files import DamagedFile
from profile_generation.store.folder import repeat_folder
from profile_generation.store.recording import RECORDING_FILE, Recording, load_recording
from profile_generation.store.samples import SAMPLES_FILE, load_samples
from profile_generation.store.schema.inputs import Inputs, inputs_of
from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.run import Notice, Point, Repeat, Run
from profile_generation.workload.datasets.fields import field_name
from profile_generation.workload.key import axes

_TOPICS = (
    memory,
    energy,
    engine_facts,
    health,
    host,
    client,
    images,
    answer,
    traffic,
    cost,
    groups,
    explain,
    first_token,
    worker_lag,
    repeats,
)
#: The fields of a point, besides its key, that analysis does not compute.
_KEPT = ("id", "_inputs", "backend", "max_batch_size", "session_len", "repeats")


def _inputs_from_settings(run: Run, point: Point) -> Inputs:
    """For a point of release 0.1.0, which saved no inputs: the run's flags are parsed again."""
    settings = settings_of(run.command, run.settings, run.given)

    def text(varied: dict[str, Any]) -> str:
        backend = {"backend": spelled(varied["backend"])} if "backend" in varied else {}
        return json.dumps(varied | backend, default=str)

    matches = (each for each, varied in expand(settings) if text(varied) == text(point.varied))
    return inputs_of(next(matches, settings))


def _own_recording(folder: Path, repeat: Repeat) -> Recording:
    recording = load_recording(folder)
    if repeat.metrics.requests_ok not in (None, int(recording.ok.sum())):
        raise DamagedFile(f"{folder / RECORDING_FILE} does not match run.json")
    return recording


def load_repeat(run: Run, point: Point, repeat: Repeat) -> tuple[Measured, list[str]]:
    """The repeat's files as they were saved, and a sentence for each that should be there and cannot be read."""
    folder, recording, samples, damaged = repeat_folder(run, point, repeat.index), None, None, []
    try:
        if repeat.status in ("ok", "partial") or (folder / RECORDING_FILE).exists():
            recording = _own_recording(folder, repeat)
    except DamagedFile as error:
        damaged.append(str(error))
    try:
        if repeat.memory.host_peak_bytes is not None or (folder / SAMPLES_FILE).exists():
            samples = load_samples(folder)
    except DamagedFile as error:
        damaged.append(str(error))
    return Measured(repeat, recording, samples), damaged


def load_point_data(run: Run, point: Point, only: Repeat | None = None) -> tuple[PointData, list[str]]:
    """The data of the point's repeats, or of one, less impossible values; and the sentences of `load_repeat`."""
    chosen = [only] if only else point.repeats
    loaded = [
        load_repeat(run, point, each)
        for each in chosen
        if each.incomplete or each.status not in ("pending", "interrupted")
    ]
    # What is impossible in one repeat goes from all, or a total would cover only some of the requests.
    invalid: dict[str, str] = {}
    for each, _ in loaded:
        invalid = (validity.impossible(each.recording) if each.recording else {}) | invalid
    measured = [
        dataclasses.replace(each, recording=each.recording and validity.without(each.recording, invalid))
        for each, _ in loaded
    ]
    inputs = point._inputs or _inputs_from_settings(run, point)
    return PointData(inputs, measured, invalid), [sentence for _, damaged in loaded for sentence in damaged]


def summarize_repeat(run: Run, point: Point, repeat: Repeat) -> None:
    """Compute one repeat's own figures and the point's status, without reading the other repeats' files."""
    point_data = load_point_data(run, point, repeat)[0]
    for each in point_data.measured:
        _fill_repeat(point, point_data, each)
    update_status(point)


def update_status(point: Point) -> None:
    """The point takes the status of its first failed repeat, or else of one that is still to come."""
    unfinished = sorted((r for r in point.repeats if r.status != "ok"), key=lambda r: r.status == "pending")
    point.status, point.error = (unfinished[0].status, unfinished[0].error) if unfinished else ("ok", None)
    point.incomplete = any(repeat.incomplete for repeat in point.repeats)
    point.warnings = list(dict.fromkeys([*point.warnings, *(w for r in point.repeats for w in r.warnings)]))


def summarize(run: Run, point: Point) -> None:
    """Bring the point up to date with its repeats."""
    point_data, damaged = load_point_data(run, point)
    _fill(point, point_data)
    point.warnings += [
        Notice("damaged_file", f"{each}, so it is left out of the figures. --resume measures it again.")
        for each in damaged
    ]


def recompute(run: Run) -> list[str]:
    """Compute every figure again. A point with a damaged file, which is named, keeps its saved figures."""
    all_damaged = []
    for point in run.points:
        point_data, damaged = load_point_data(run, point)
        all_damaged += damaged
        if not damaged:
            _fill(point, point_data)
    return all_damaged


def regroup(run: Run, field: str) -> None:
    """Have `recompute` group by prompt length. A field of the rows is known only if the run recorded it."""
    for point in run.points:
        inputs = point._inputs or _inputs_from_settings(run, point)
        if field_name(inputs.group_by or "") == field_name(field):
            continue
        if field != BY_LENGTH:
            raise UsageError(
                f"--group-by {field}: that field was not recorded in {run.path}. Give the flag when you "
                f"measure, or group by {BY_LENGTH}."
            )
        point._inputs, point.groups = replace(inputs, group_by=field), []


def _blank(point: Point) -> Point:
    return Point(**axes(point), **{name: getattr(point, name) for name in _KEPT})


def _fill(point: Point, point_data: PointData) -> None:
    blank = _blank(point)
    for name in Point.__struct_fields__:
        setattr(point, name, getattr(blank, name))
    update_status(point)
    if not point_data.measured:
        return
    with _costing_only(point, "metrics"):
        point.metrics = latency.metrics(point_data.recordings)
        _note_latency_sources(point, point_data)
    for each in point_data.measured:
        _fill_repeat(point, point_data, each, point.metrics if len(point_data.measured) == 1 else None)
    for topic in _TOPICS:
        with _costing_only(point, topic.__name__.rpartition(".")[2]):
            topic.annotate(point, point_data)
    validity.explain_absences(point, point_data.invalid)
    # Without these two, the status `ok` would pass a gate that nothing was held against.
    lacks_metrics = point_data.recordings and point.metrics == Metrics()
    if point.status == "ok" and (lacks_metrics or (point_data.inputs.slo and point.slo is None)):
        point.status, point.error = (
            "failed",
            "its latencies or objectives could not be computed; see its warnings.",
        )
    point.warnings = list(dict.fromkeys(point.warnings))


def _fill_repeat(point: Point, point_data: PointData, each: Measured, known: Metrics | None = None) -> None:
    if each.recording is None and each.repeat.metrics.requests_ok is not None:
        return  # its file is damaged, and the saved figures are all that is left
    alone, its_own = _blank(point), dataclasses.replace(point_data, measured=[each])
    with _costing_only(point, "metrics"):
        each.repeat.metrics = alone.metrics = known or latency.metrics(its_own.recordings)
    with _costing_only(point, "memory"):
        memory.annotate(alone, its_own)
    each.repeat.memory = alone.memory


@contextlib.contextmanager
def _costing_only(point: Point, topic: str) -> Iterator[None]:
    """A topic that fails loses the figures that it had not yet computed, and the others go on."""
    try:
        yield
    except Exception as error:
        why = f"computing it failed with {kind_and_place(error)}"
        point.sources[topic] = f"absent: {why}"
        message = f"{topic} is incomplete: {why}. The recording is saved; please report this with the run."
        point.warnings.append(Notice("analysis_failed", message))


def _note_latency_sources(point: Point, point_data: PointData) -> None:
    recordings, metrics = point_data.recordings, point.metrics
    if not metrics.requests_ok:
        why = "no request succeeded" if recordings else f"the point is {point.status}"
    elif not all(recording.streamed for recording in recordings):
        why = "the output was not streamed"
    elif not metrics.ttft_ms.count:
        why = "each reply arrived in one piece"
    else:
        why = "no request had a second chunk"
    spread = any((r.fact("tokens_estimated")[r.ok] == 1).any() for r in recordings)
    for name in latency.SAMPLES:
        if not getattr(metrics, name).count:
            point.sources[f"metrics.{name}"] = f"absent: {why}"
        elif spread and name in ("itl_ms", "tpot_ms"):
            how = "the server gave no count for each chunk, so its total is spread over them"
            point.sources[f"metrics.{name}"] = f"estimated: {how}"
    if point.simulated:
        point.sources["metrics"] = "simulated: no model ran"
    # A count that is only an estimate does not show that a request ended early.
    counted = [(r, r.ok & (r.fact("output_from_usage") != 0)) for r in recordings]
    short = sum(int((r.request_output_tokens < r.request_asked_tokens)[which].sum()) for r, which in counted)
    if short and metrics.requests_ok and metrics.output_tokens and not point_data.inputs.whole_requests:
        message = (
            f"{short} of {metrics.requests_ok} requests ended early; the figures use the real lengths "
            f"(mean {metrics.output_tokens / metrics.requests_ok:.1f} tokens). Compare only with runs of the same real lengths."
        )
        point.warnings.append(Notice("short_output", message))
