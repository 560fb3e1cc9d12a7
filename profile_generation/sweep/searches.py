"""A run's capacity searches, one for each repeat, variant and shape, as chains of jobs that any placement can run."""

from __future__ import annotations

import dataclasses
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from profile_generation.analysis.ranking import merged, ranked, shape_of
from profile_generation.errors import UsageError
from profile_generation.settings.settings import Settings
from profile_generation.settings.variants import Variant
from profile_generation.store.schema.run import Point, has_warning
from profile_generation.store.schema.traffic import Capacity
from profile_generation.supervise.job import Job
from profile_generation.sweep.capacity import failure_stands, find_answer
from profile_generation.sweep.sweep import Sweep
from profile_generation.workload.dataset import Dataset
from profile_generation.workload.files import read_dataset, tokenizer_source
from profile_generation.workload.key import point_id
from profile_generation.workload.points import fixed_lengths, image_sizes, in_pass_order
from profile_generation.workload.probes import Probes
from profile_generation.workload.spec import PointSpec

MAX_SEARCHES = 500
#: Moves a repeat's prompts and arrivals away from the first's.
_SERIALS_PER_REPEAT = 10_000_019
Measure = Callable[[PointSpec], Point]


@dataclasses.dataclass
class Search:
    """One search, with an engine of its own."""

    #: The variant's, with one shape and one repeat.
    settings: Settings
    probes: Probes
    repeat: int
    #: What the ids of its points begin with. Empty for a run's only search.
    prefix: str
    #: The variant and shape, as an answer that is still unfinished.
    blank: Capacity

    def own(self, spec: PointSpec, position: int) -> PointSpec:
        """A planned probe, with the id and the prompts that it has in this search."""
        # The searches on one --url are planned as one series, so their prompts differ already.
        shift = 0 if self.settings.url else self.repeat * _SERIALS_PER_REPEAT
        prompts = replace(spec.prompt_range, first_serial=spec.prompt_range.first_serial + shift)
        return replace(spec, id=self.prefix + point_id(position, spec), prompt_range=prompts)


def plan_searches(variants: Sequence[Variant]) -> list[Search]:
    """One pass over the variants and shapes for each repeat, so that drift spreads over all of them."""
    first = variants[0].settings
    shapes = [lengths | size for lengths in fixed_lengths(first) for size in image_sizes(first)]
    shapes = [shape for index, shape in enumerate(shapes) if shape not in shapes[:index]]
    if (count := first.repeat * len(variants) * len(shapes)) > MAX_SEARCHES:
        raise UsageError(f"that makes {count:,} searches, and the limit is {MAX_SEARCHES}. Ask for fewer.")
    datasets: dict[tuple[object, ...], Dataset] = {}

    def read(s: Settings, rows: int) -> Dataset:
        made_for = (s.backend, s.api, s.model, s.top_k, s.top_p, s.temperature) if s.whole_requests else ()
        if (source := (tokenizer_source(s), rows, s.prompt_tokens, *made_for)) not in datasets:
            datasets[source] = read_dataset(s, rows)
        return datasets[source]

    # A server that we do not restart may have cached the prompts of every earlier search.
    sent_to: dict[str, list[PointSpec]] = {}
    searches: list[Search] = []
    passes = [(repeat, each) for repeat in range(first.repeat) for each in in_pass_order(variants, repeat)]
    for (repeat, variant), shape in itertools.product(passes, shapes):
        narrowed: dict[str, Any] = {name: (value,) for name, value in shape.items()}
        settings = dataclasses.replace(variant.settings, repeat=1, **narrowed)
        sent = sent_to.setdefault(settings.url, []) if settings.url else []
        probes = Probes(dataclasses.replace(variant, settings=settings), read, sent)
        prefix = f"s{len(searches):02d}-" if count > 1 else ""
        searches.append(Search(settings, probes, repeat, prefix, Capacity(varied=variant.varied, **shape)))
    return searches


def bounds(searches: Sequence[Search]) -> list[PointSpec]:
    """The lightest and heaviest point of each variant and shape."""
    firsts = (search for search in searches if search.repeat == 0)
    return [search.own(spec, at) for search in firsts for at, spec in enumerate(search.probes.bounds())]


class Searches:
    """Hands out each search's jobs one at a time, and keeps the run's answers up to date."""

    def __init__(self, sweep: Sweep, searches: Sequence[Search]) -> None:
        self._sweep, self._searches = sweep, searches
        self._saved = {point.id: point for point in sweep.run.points}
        earlier = {_setting(each): each.repeats or [each] for each in sweep.run.capacities}
        #: By setting, the answer of each repeat.
        self._answers = {
            _setting(s.blank): list(earlier.get(_setting(s.blank), [s.blank] * sweep.settings.repeat))
            for s in searches
        }
        #: By the id of each probe that has been handed out, the rest of its search.
        self._rest: dict[str, Iterator[Job]] = {}
        several = len({repr(search.blank.varied) for search in searches}) > 1
        self._needs_ceilings = several and sweep.settings.repeat == 1
        self._publish()

    def first_jobs(self) -> Iterator[Job]:
        """The first job of each search that has any left."""
        return filter(None, (self._next(self._jobs(search)) for search in self._searches))

    def following(self, done: Job) -> Job | None:
        return self._next(self._rest.pop(done.spec.id))

    def _next(self, jobs: Iterator[Job]) -> Job | None:
        if job := next(jobs, None):
            self._rest[job.spec.id] = jobs
        return job

    def _jobs(self, search: Search) -> Iterator[Job]:
        saved = {name: point for name, point in self._saved.items() if name.startswith(search.prefix)}
        # Where no saved probe ever worked, the fault was not the load's, and a resume tries them all again.
        worked = any(point.status == "ok" for point in saved.values())
        points: list[Point] = []
        steps = _steps(
            partial(find_answer, search.settings, search.probes, checks_above=self._needs_ceilings)
        )
        step = next(steps)
        while isinstance(step, PointSpec):
            spec, before = search.own(step, len(points)), points[-1] if points else None
            if not (worked and spec.id in saved and failure_stands(saved[spec.id], before)):
                for job in self._sweep.jobs([spec]):
                    self._answer(search, Capacity(), points)
                    yield job
            points.append(point := self._sweep.add(spec))
            if not worked and all(map(_did_not_load, points)):
                why = (point.error or point.status).splitlines()[0]
                step = Capacity(outcome="none", missed_point=point.id, binding=point.status, load_error=why)
                break
            step = steps.send(point)
        steps.close()
        self._answer(search, step, points)
        self._sweep.save()

    def _answer(self, search: Search, found: Capacity, points: Sequence[Point]) -> None:
        names = ("varied", "prompt_tokens", "completion_tokens", "image_size")
        setting = {name: getattr(search.blank, name) for name in names}
        answer = replace(found, **setting, probes=[point.id for point in points])
        self._answers[_setting(answer)][search.repeat] = answer
        self._publish()

    def _publish(self) -> None:
        run = self._sweep.run
        run.capacities = ranked([merged(answers) for answers in self._answers.values()])
        run.capacity = run.capacities[0]


def _did_not_load(probe: Point) -> bool:
    return not probe.engine and not has_warning(probe, "node_lost")


def _setting(capacity: Capacity) -> str:
    return repr((capacity.varied, shape_of(capacity)))


def _steps(find: Callable[[Measure], Capacity]) -> Generator[PointSpec | Capacity, Point, None]:
    """`find` as a generator: it yields each probe, is sent its point, and yields the answer last.

    So several searches can wait for their probes at once. The thread only holds `find`'s place: it and the
    caller take turns.
    """
    asked: queue.SimpleQueue[PointSpec | Capacity | BaseException] = queue.SimpleQueue()
    told: queue.SimpleQueue[Point | None] = queue.SimpleQueue()

    def measure(spec: PointSpec) -> Point:
        asked.put(spec)
        if (point := told.get()) is None:
            raise GeneratorExit
        return point

    def run() -> None:
        try:
            asked.put(find(measure))
        except BaseException as error:
            asked.put(error)

    threading.Thread(target=run, name="search", daemon=True).start()
    try:
        while not isinstance(step := asked.get(), BaseException):
            told.put((yield step))
        raise step
    finally:
        told.put(None)
