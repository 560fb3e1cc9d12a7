"""One of the two runs, and the independent samples that each of its points offers."""

from __future__ import annotations

import itertools
import os
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from profile_generation.analysis import energy, host, latency
from profile_generation.analysis.compare.result import Estimate, Sample
from profile_generation.analysis.compare.upstream_csv import read_csv
from profile_generation.analysis.figures import estimated
from profile_generation.analysis.named import ENERGY, Metric
from profile_generation.analysis.point import load_point_data
from profile_generation.analysis.point_data import PointData
from profile_generation.store.files import DamagedFile
from profile_generation.store.folder import load_run, repeat_folder
from profile_generation.store.recording import Recording, load_recording, selected
from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.run import Point, Repeat, Run, has_warning

#: More rounds than this are taken in consecutive groups, which are also closer to independent.
_MOST_ROUNDS = 30
#: A metric's value, and the samples that it is the mean of, by the index of their repeat or round.
Measurement = tuple[Estimate, dict[int, float]]


@dataclass
class ComparedRun:
    """Run A or B of a comparison, from a run folder or a CSV. `damaged` gathers its unreadable files."""

    name: str
    run: Run
    from_csv: bool = False
    damaged: list[str] = field(default_factory=list)
    _rounds: dict[str, list[Repeat]] = field(default_factory=dict)

    def measure(self, point: Point, metric: Metric) -> Measurement:
        if self.from_csv and metric.name.startswith(("memory.", "energy.")):
            return Estimate(), {}  # a CSV gives one GPU's share, and not the number of GPUs
        holders: Mapping[int, Point | Repeat] = {r.index: r for r in point.repeats if r.status == "ok"}
        sample: Sample = "repeat"
        if len(holders) < 2:
            holders = {0: point}
            if metric.path[0] == "metrics" and (rounds := self._rounds_of(point)):
                holders, sample = dict(enumerate(rounds)), "round"
        elif metric.name == ENERGY:
            holders = self._with_energy(point)
        values = {n: value for n, holder in holders.items() if (value := metric.read(holder)) is not None}
        if not values:
            return Estimate(), {}
        # The median of a single request is that request, which is all that a round of one session has.
        tail = None if metric.percent == 50 else metric.percent
        thin = any(tail and latency.too_few(metric.distribution(each), tail) for each in holders.values())
        found = Estimate(
            value=statistics.fmean(values.values()), samples=len(values), sample=sample, thin=thin
        )
        found.estimated = estimated(point, *metric.path)
        return found, values

    def lost_to_host(self, point: Point) -> float:
        """The share of the time that other programs took, if the point warns of them. All, if its files are gone."""
        if not has_warning(point, "host_busy"):
            return 0
        found = host.busiest(load_point_data(self.run, point)[0])
        return found.lost if found else 1

    def _rounds_of(self, point: Point) -> list[Repeat]:
        closed_grid = self.run.command != "throughput" and point.rate is None and point.prompt_tokens
        if self.from_csv or not (closed_grid and point.concurrency and point.repeats):
            return []
        if point.id not in self._rounds:
            try:
                recording = load_recording(repeat_folder(self.run, point, point.repeats[0].index))
                found = round_metrics(recording, point.concurrency)
            except DamagedFile as error:
                self.damaged.append(str(error))
                found = []
            self._rounds[point.id] = [Repeat(index=n, metrics=each) for n, each in enumerate(found)]
        return self._rounds[point.id]

    def _with_energy(self, point: Point) -> dict[int, Point]:
        """A point for each repeat, with the energy from its files. run.json holds only the whole point's."""
        point_data, damaged = load_point_data(self.run, point)
        self.damaged += damaged
        singles = {}
        for each in point_data.measured:
            single = Point(id=point.id, metrics=each.repeat.metrics, memory=each.repeat.memory)
            energy.annotate(single, PointData(point_data.inputs, [each]))
            singles[each.repeat.index] = single
        return singles


def open_compared_run(name: str) -> ComparedRun:
    """Open a run folder, its run.json, or a CSV."""
    path = Path(os.path.expanduser(name))
    try:
        with open(path, "rb") as file:
            is_csv = b"{" not in file.read(16) and path.suffix.lower() != ".json"
    except OSError:  # a folder, or something that `load_run` will name
        is_csv = path.suffix.lower() == ".csv" and not path.is_dir()
    return ComparedRun(name, read_csv(path), from_csv=True) if is_csv else ComparedRun(name, load_run(path))


def round_metrics(recording: Recording, concurrency: int) -> list[Metrics]:
    """The figures of each round, which is the next `concurrency` requests by start. One round gives none."""
    rounds = len(recording.request_outcome) // concurrency
    if rounds < 2:
        return []
    edges = np.linspace(0, rounds, min(rounds, _MOST_ROUNDS) + 1).astype(int) * concurrency
    found = []
    previous_end_ns = None
    for first, stop in itertools.pairwise(edges):
        part = selected(recording, np.arange(first, stop))
        metrics, window = latency.metrics([part]), latency.window_ns(part)
        if window is None or (previous_end_ns is not None and window[1] <= previous_end_ns):
            return []
        # Rounds overlap when sessions drift apart. Each gets only the time since the one before ended.
        if previous_end_ns is not None:
            stretch = (window[1] - window[0]) / (window[1] - previous_end_ns)
            for name in ("output_tok_per_s", "total_tok_per_s", "requests_per_s"):
                if (rate := getattr(metrics, name)) is not None:
                    setattr(metrics, name, rate * stretch)
        previous_end_ns = window[1]
        found.append(metrics)
    return found
