"""What differs between two runs besides their results."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from profile_generation.analysis.compare.compared_run import ComparedRun
from profile_generation.analysis.compare.result import Difference
from profile_generation.analysis.health import DISTURBANCES
from profile_generation.backends.table import backend_of
from profile_generation.settings.option import flag
from profile_generation.settings.settings import ENGINE_FLAGS, OPTIONS
from profile_generation.store.schema.run import Point, Run
from profile_generation.workload.key import PointKey, named_axes

#: Some TurboMind releases make one token more than asked, which is under this from 100 tokens on.
_TOKENS_TOLERANCE = 0.01
#: A pool that is a share of free memory moves a little from one load to the next.
_CAPACITY_TOLERANCE = 0.02
#: Settings that the points themselves or an entry of the unfair list already show.
_SHOWN_ELSEWHERE = {
    *(name for name in PointKey.__struct_fields__ if name != "replay_speed"),  # one speed is not in the key
    *("vary", "variants", "variant", "backend"),
    *("max_batch_size", "top_k", "top_p", "temperature", "enable_prefix_caching", "model_footprint"),
}
_UNKNOWN = "not recorded"


def mean_tokens(point: Point) -> tuple[float, float] | None:
    """The mean input and output of a request that succeeded. Upstream's CSV has only what was asked for."""
    found = point.metrics
    if found.requests_ok and found.input_tokens is not None and found.output_tokens is not None:
        return found.input_tokens / found.requests_ok, found.output_tokens / found.requests_ok
    if point.prompt_tokens is None or point.completion_tokens is None:
        return None
    return point.prompt_tokens, point.completion_tokens


def equal_tokens(a: Point, b: Point) -> bool:
    of_a, of_b = mean_tokens(a), mean_tokens(b)
    if of_a is None or of_b is None:
        return False
    return all(math.isclose(x, y, rel_tol=_TOKENS_TOLERANCE) for x, y in zip(of_a, of_b))


@dataclass
class _View:
    """One point of one run. Each method describes it in one respect, or gives None."""

    run: Run
    point: Point

    @cached_property
    def settings(self) -> dict[str, Any]:
        variants, name = self.run.settings.get("variants"), str(self.point.varied.get("variant"))
        variant = variants.get(name) if isinstance(variants, dict) else None
        return {
            **self.run.settings,
            **(variant if isinstance(variant, dict) else {}),
            **named_axes(self.point),
        }

    @property
    def resolved(self) -> dict[str, Any]:
        return self.point.engine.settings if self.point.engine else {}

    def tokens(self) -> str | None:
        found = mean_tokens(self.point)
        return "{:.6g} in, {:.6g} out".format(*found) if found else None

    def max_batch_size(self) -> str | None:
        found = self.resolved.get("max_batch_size") or self.point.max_batch_size
        return str(found) if found else None

    def has_pool_like(self, other: _View) -> bool:
        a, b = (v.point.memory.kv_capacity_tokens or v.point.memory.kv_pool_bytes for v in (self, other))
        return math.isclose(a or 0, b or -1, rel_tol=_CAPACITY_TOLERANCE)

    def capacity(self) -> str | None:
        if tokens := self.point.memory.kv_capacity_tokens:
            return f"{tokens:,} tokens"
        pool_bytes = self.point.memory.kv_pool_bytes
        return f"{pool_bytes:,} bytes" if pool_bytes else None

    def sampling(self) -> str | None:
        names = ("top_k", "top_p", "temperature")
        body = self.settings.get("extra_body")
        sent = self.resolved.get("sampling")  # a server is sent only some of the flags
        values = {
            **(sent if isinstance(sent, dict) else self.settings),
            **(body if isinstance(body, dict) else {}),
        }
        if not values.keys() & names:
            return None
        if values.get("top_k") == 1 or values.get("temperature") == 0:
            return "greedy"
        return ", ".join(f"{name} {_text(values.get(name))}" for name in names)

    def prefix_caching(self) -> str | None:
        facts, prompted = self.point.engine_facts, self.point.metrics.input_tokens
        if facts and facts.cached_tokens and prompted and facts.cached_tokens / prompted >= 0.005:
            return f"on, {facts.cached_tokens / prompted:.0%} of prompt tokens cached"
        if backend_of(self.point.backend).over_http:
            return "the server's own"
        enabled = self.resolved.get("enable_prefix_caching", self.settings.get("enable_prefix_caching"))
        return None if enabled is None else "on" if enabled else "off"

    def hardware(self) -> str | None:
        machines = [repeat.hardware or self.run.environment.hardware for repeat in self.point.repeats]
        cpus = sorted({f"{each.cpu} ({each.cpu_count} CPUs)" for each in machines if each.cpu})
        used = self.point.memory.gpus
        # Where it is not known which GPUs served, the node's stand in for them.
        on_cpu = self.point.engine and self.point.engine.gpu_uuids == []
        gpus = used or ([] if on_cpu or not machines else machines[0].gpus)
        names = Counter(gpu.name or "GPU" for gpu in gpus)
        return ", ".join([*(f"{count} × {name}" for name, count in sorted(names.items())), *cpus]) or None

    def transport(self) -> str:
        return "HTTP" if backend_of(self.point.backend).over_http else "in process"

    def simulated(self) -> str:
        return "simulated" if self.point.simulated else "real"

    def disturbances(self) -> str:
        found = {each.code for each in self.point.warnings if each.code in DISTURBANCES}
        if any(repeat.host_shared for repeat in self.point.repeats):
            found.add("host_shared")
        return ", ".join(sorted(found)) or "none"

    def others(self, across_backends: bool) -> dict[str, Any]:
        engine, hardware = self.point.engine, self.run.environment.hardware
        own = {
            _spelled(name): value
            for name, value in self.settings.items()
            if name not in _SHOWN_ELSEWHERE and (name not in OPTIONS or OPTIONS[name].affects_results)
        }
        # What the engine resolved stands in place of the flag of the same name.
        own |= {_spelled(name): v for name, v in self.resolved.items() if name not in _SHOWN_ELSEWHERE}
        if across_backends:
            backend = backend_of(self.point.backend)
            # The run's value of a flag that this engine does not take says nothing about it.
            for name in ENGINE_FLAGS:
                if backend.instead_of(name) and not backend.acts_on(name, None):
                    own.pop(flag(name), None)
            equivalents = backend.comparable(self.resolved) if self.resolved else {}
            own |= {_spelled(name): value for name, value in equivalents.items() if value is not None}
        return {
            "backend": self.point.backend,
            "engine": f"{engine.name} {engine.version or ''}".strip() if engine else None,
            "variant": self.point.varied.get("variant"),
            **own,
            "driver": hardware.driver,
            "profile_generation": self.run.environment.version,
        }


_UNFAIR: dict[str, Callable[[_View], str | None]] = {
    "real token counts": _View.tokens,
    "max_batch_size": _View.max_batch_size,
    "KV capacity": _View.capacity,
    "sampling": _View.sampling,
    "prefix caching": _View.prefix_caching,
    "hardware": _View.hardware,
    "in-process or HTTP": _View.transport,
    "simulated or real": _View.simulated,
    "disturbances": _View.disturbances,
}
#: The settings behind some of those. Under `--by` one of them may be the very thing that is compared.
_SET_BY = {
    "max_batch_size": ("max_batch_size",),
    "KV capacity": ("cache_max_entry_count",),
    "sampling": ("top_k", "top_p", "temperature"),
    "prefix caching": ("enable_prefix_caching",),
}


def _spelled(name: str) -> str:
    return flag(name) if name in OPTIONS else name


def _text(value: object) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def differences(
    run_a: ComparedRun, run_b: ComparedRun, pairs: Mapping[int, tuple[Point, Point]]
) -> tuple[list[Difference], list[Difference]]:
    """Those that make the comparison unfair, and the others. Each names its pairs by their positions."""
    unfair: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    other: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    any_csv = run_a.from_csv or run_b.from_csv
    views = {at: (_View(run_a.run, a), _View(run_b.run, b)) for at, (a, b) in pairs.items()}
    for (what, describe), (position, (a, b)) in itertools.product(_UNFAIR.items(), views.items()):
        of_a, of_b = describe(a), describe(b)
        alike = of_a == of_b or (describe is _View.capacity and a.has_pool_like(b))
        # Two busy hosts are not equally busy.
        alike &= not (describe is _View.disturbances and "host_busy" in (of_a or ""))
        if not alike and not (any_csv and None in (of_a, of_b)):
            meant = any(a.point.varied.get(key) != b.point.varied.get(key) for key in _SET_BY.get(what, ()))
            (other if meant else unfair)[what, of_a or _UNKNOWN, of_b or _UNKNOWN].append(position)
    for position, (a, b) in views.items():
        if any_csv:
            of_a, of_b = (_UNKNOWN if each.from_csv else "recorded" for each in (run_a, run_b))
            unfair["settings and hardware", of_a, of_b].append(position)
            continue
        others_a, others_b = (each.others(a.point.backend != b.point.backend) for each in (a, b))
        # Engines and releases have different settings, and listing each that the other lacks would say nothing.
        one_engine = all(others_a[what] == others_b[what] for what in ("backend", "engine"))
        for what in others_a | others_b:
            both = what in others_a and what in others_b
            if (both or one_engine) and others_a.get(what) != others_b.get(what):
                other[what, _text(others_a.get(what)), _text(others_b.get(what))].append(position)
    return _listed(unfair), _listed(other)


def _listed(found: dict[tuple[str, str, str], list[int]]) -> list[Difference]:
    return [Difference(what=what, a=a, b=b, points=points) for (what, a, b), points in found.items()]
