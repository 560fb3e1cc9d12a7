"""The settings that a point's figures depend on."""

from __future__ import annotations

import contextlib
from typing import Literal

from msgspec import Struct

from profile_generation.backends.table import BACKENDS, backend_of
from profile_generation.errors import UsageError
from profile_generation.settings.objectives import Limit, parse_limit
from profile_generation.settings.settings import Settings


class Inputs(Struct, kw_only=True):
    """All that analysis knows of the settings, with the point's variant applied.

    They are saved with the point, so that opening a run parses no flag. None of them can hold a secret.
    A new field needs a default that is true of the runs that were saved without it.
    """

    command: str = "sweep"
    model: str = ""
    #: The point ran against a server that the profiler did not start.
    external_server: bool = False
    gpus_named: bool = False
    metrics_named: bool = False
    client_processes: int = 1
    cache_max_entry_count: float | None = None
    #: Whether DATASET was named, whether the prompts are text from a file, and whether lengths are drawn.
    has_dataset: bool = False
    real_text: bool = False
    random_lengths: bool = False
    #: Each row was sent as written, so its length limit is no target.
    whole_requests: bool = False
    #: None unless the user set it.
    num_prompts: int | None = None
    duration_s: float | None = None
    staggered: bool = False
    shared_prefix: int = 0
    num_prefixes: int = 1
    turns: int = 1
    think_time_s: float = 0.0
    #: The synthetic images in each request.
    images: int = 0
    slo: list[Limit] = []
    group_by: str | None = None
    gpu_hour_price: float | None = None
    #: The GPUs of one engine, as `--server-gpus` states them and as its settings ask for them.
    server_gpus: int | None = None
    asked_gpus: int = 1
    #: How the profiler set the batch size: to fit the run's load, or only where the engine's own was too small.
    batch_sizing: Literal["fitted", "at_least"] | None = None


def inputs_of(s: Settings) -> Inputs:
    return Inputs(
        command=s.command,
        model=s.model,
        external_server=s.uses_server and s.server_cmd is None,
        gpus_named=bool(s.gpus),
        metrics_named=bool(s.metrics_url),
        client_processes=s.client_processes,
        cache_max_entry_count=s.engine_flags().get("cache_max_entry_count"),
        has_dataset=bool(s.dataset),
        real_text=bool(s.dataset or s.prompt_source),
        random_lengths=s.random_lengths,
        whole_requests=s.whole_requests,
        num_prompts=s.num_prompts if "num_prompts" in s.given else None,
        duration_s=s.duration,
        staggered=bool(s.stagger),
        shared_prefix=s.shared_prefix,
        num_prefixes=s.num_prefixes,
        turns=s.turns,
        think_time_s=s.think_time,
        images=s.images if s.image_size else 0,
        slo=[parse_limit(text) for text in s.slo],
        group_by=s.group_by,
        gpu_hour_price=s.gpu_hour_price,
        server_gpus=s.server_gpus,
        asked_gpus=_asked_gpus(s),
        batch_sizing=_batch_sizing(s),
    )


def _batch_sizing(s: Settings) -> Literal["fitted", "at_least"] | None:
    if s.uses_server or "max_batch_size" in s.asked_options():
        return None
    with contextlib.suppress(UsageError):  # an option that the engine will refuse
        if sized := backend_of(s.backend).sized_options(s, 1, 1):
            return "fitted" if "max_batch_size" in sized else "at_least"
    return None


def _asked_gpus(s: Settings) -> int:
    with contextlib.suppress(KeyError, UsageError):  # a plug-in, or an option that the engine will refuse
        return BACKENDS[s.backend].gpu_count(s) or s.tp
    return s.tp
