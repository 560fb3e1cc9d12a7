"""From settings to the points of a run."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import ChainMap
from collections.abc import Sequence
from typing import Any, TypeVar

import psutil
from msgspec.structs import replace

from profile_generation.backends.table import backend_of
from profile_generation.checkpoint.files import read_config
from profile_generation.checkpoint.shape import is_mixture_of_experts
from profile_generation.errors import UsageError
from profile_generation.settings.grid import MAX_JOBS, MAX_POINTS, MAX_REQUEST_TOKENS
from profile_generation.settings.settings import Settings
from profile_generation.settings.traffic import MAX_REQUESTS
from profile_generation.settings.variants import Variant
from profile_generation.workload.dataset import Dataset, Warnings, row_tokens
from profile_generation.workload.files import model_source, read_dataset, tokenizer_source
from profile_generation.workload.images import check_images
from profile_generation.workload.key import PointKey, axes, point_id
from profile_generation.workload.plans import warmup_size
from profile_generation.workload.replay import chains, played
from profile_generation.workload.spec import PointSpec, PromptRange

SYNTHETIC_ADVICE = "Cut the prompts from real text with --prompt-source FILE."
#: The engine's batch size where nothing caps an open loop.
_OPEN_LOOP_BATCH = 256
#: A timed point prepares this many conversations, or tokens if that is less, and makes the rest as it runs.
_SUPPLY = 4096
_SUPPLY_TOKENS = 2 << 20
#: The rows of a data set that are drawn for a closed loop that only --duration ends.
_SUPPLY_ROWS = 5000
#: An engine that tokenizes text itself may add a start token, or split it differently.
_TOKENIZING_SLACK = 16
#: A prompt token is held by the parent, the message and the worker; an output token by its recording.
_BYTES_PER_TOKEN = 16
_BYTES_PER_REQUEST = 1500
#: The step of a capacity search, which cannot know its total. A prime keeps resumes apart in any vocabulary.
_SERIALS_PER_RESUME = 1_000_000_007
_T = TypeVar("_T")


def in_pass_order(variants: Sequence[_T], repeat: int) -> Sequence[_T]:
    """Every other pass takes the variants backwards, so that a machine that slows steadily favours none."""
    return variants[::-1] if repeat % 2 else variants


def plan_points(variants: list[Variant]) -> list[PointSpec]:
    """The run's points in grid order: variant, concurrency, rate, speed, lengths, image size."""
    grids = [_grid(variant.settings) for variant in variants]
    sizes = [math.prod(map(len, grid)) for grid in grids]
    if sum(sizes) > MAX_POINTS:
        raise UsageError(f"the grid has {sum(sizes):,} points, and the limit is {MAX_POINTS:,}. Split it.")
    if (jobs := sum(size * variant.settings.repeat for size, variant in zip(sizes, variants))) > MAX_JOBS:
        raise UsageError(
            f"{sum(sizes):,} points with their repeats make {jobs:,} measurements, and the limit is "
            f"{MAX_JOBS:,}. Lower --repeat, or split the grid."
        )
    specs: list[PointSpec] = []
    datasets: dict[tuple[object, ...], Dataset] = {}
    for variant, grid in zip(variants, grids):
        s = variant.settings
        keys = [PointKey(**ChainMap(*steps), varied=variant.varied) for steps in itertools.product(*grid)]
        counts = [conversations_wanted(s, key) for key in keys]
        rows = sum(counts) * s.repeat * len(variants) if keeps_cache(s) else max(counts)
        # Whole requests are made for one backend and API, and for its sampling.
        made_for = (s.backend, s.api, s.model, s.top_k, s.top_p, s.temperature) if s.whole_requests else ()
        source = (tokenizer_source(s), rows, *made_for)
        if source not in datasets:
            datasets[source] = read_dataset(s, rows)
        if "concurrency" not in s.given:
            keys = [_default_load(s, key, datasets[source]) for key in keys]
        variant = with_advice(variant, datasets[source])
        for key in keys:
            specs.append(point_spec(variant, key, datasets[source], specs))
    total = next_serial(specs)
    return [replace(p, prompt_range=replace(p.prompt_range, serials_per_resume=total)) for p in specs]


def _default_load(s: Settings, key: PointKey, dataset: Dataset) -> PointKey:
    """The key where -c is not set: a timed trace has no cap, and another has no more sessions than it fills."""
    if dataset.timed:
        return replace(key, concurrency=None)
    if dataset.trace and key.concurrency and not _goes_on(s, dataset):
        return replace(key, concurrency=min(key.concurrency, len(chains(dataset.trace))))
    return key


def _goes_on(s: Settings, dataset: Dataset) -> bool:
    """Whether the worker makes more conversations until --duration. Those could share no trace's prefixes."""
    shares = dataset.chained or any(request.shared_tokens for request in dataset.trace)
    return s.duration is not None and not (dataset.timed or shares)


def _grid(s: Settings) -> list[list[dict[str, Any]]]:
    """For each axis, its steps as fields of a `PointKey`. An axis that is not in use has one empty step."""
    caps = () if s.rate and "concurrency" not in s.given else s.concurrency
    return [
        [{"concurrency": cap} for cap in caps] or [{}],
        [{"rate": rate} for rate in s.rate] or [{}],
        [{"replay_speed": speed} for speed in s.replay_speeds] if len(s.replay_speeds) > 1 else [{}],
        fixed_lengths(s),
        image_sizes(s),
    ]


def fixed_lengths(s: Settings) -> list[dict[str, Any]]:
    if s.dataset or s.random_lengths:
        return [{}]
    return [
        {"prompt_tokens": p, "completion_tokens": o} for p, o in zip(s.prompt_tokens, s.completion_tokens)
    ]


def image_sizes(s: Settings) -> list[dict[str, Any]]:
    return [{"image_size": size} for size in s.image_size] or [{}]


def keeps_cache(s: Settings) -> bool:
    """Whether one point's prompts could still be cached during the next."""
    return s.url is not None or s.reuse_engine


def next_serial(specs: list[PointSpec]) -> int:
    if not specs:
        return 0
    return (
        specs[-1].prompt_range.first_serial
        + specs[-1].prompt_range.serials_per_repeat * specs[-1].settings.repeat
    )


def next_row(s: Settings, specs: list[PointSpec]) -> int:
    if not (specs and keeps_cache(s)):
        return 0
    return specs[-1].prompt_range.first_row + specs[-1].conversations * s.repeat


def _most_conversations(s: Settings, key: PointKey) -> int | None:
    """None where only --duration ends the point."""
    asked = s.num_prompts if "num_prompts" in s.given or s.duration is None else None
    if key.rate is not None and s.duration is not None:
        return min(max(math.ceil(round(key.rate * s.duration, 6)), 1), asked or MAX_REQUESTS + 1)
    if asked or s.duration is None:
        return asked or (key.concurrency or 1) * s.test_round
    return None


def conversations_wanted(s: Settings, key: PointKey) -> int:
    """The conversations to prepare, or the rows to draw from a data set."""
    most = _most_conversations(s, key)
    prompt, output = (
        key.prompt_tokens or s.random_input_len or 0,
        key.completion_tokens or s.random_output_len or 0,
    )
    if most and not (prompt and s.duration):
        return most
    supply = min(_SUPPLY, _SUPPLY_TOKENS // (prompt + output)) // s.turns if prompt else _SUPPLY_ROWS
    supply = max(supply, 2 * (key.concurrency or 1), 8)
    # Every shared prefix gets an equal part, also when the supply is used again.
    supply += -supply % s.num_prefixes if s.shared_prefix else 0
    return min(supply, most or supply)


def with_advice(variant: Variant, dataset: Dataset) -> Variant:
    s, warnings = variant.settings, list(dataset.warnings)
    backend = backend_of(s.backend)
    if not (dataset.rows or dataset.corpus or s.whole_requests or backend.simulated):
        config = read_config(model_source(s), download=backend.loads_model)
        if config is None and s.tokenizer:
            config = read_config(s.tokenizer)
        affected = ["expert routing"] if config and is_mixture_of_experts(config) else []
        affected += ["draft acceptance"] if s.speculative_algorithm else []
        if affected:
            message = f"Random token ids distort {' and '.join(affected)}. {SYNTHETIC_ADVICE}"
            warnings.append(("synthetic_prompts", message))
    return dataclasses.replace(variant, warnings=(*variant.warnings, *warnings))


def point_spec(
    variant: Variant, key: PointKey, dataset: Dataset, earlier: list[PointSpec], count: int | None = None
) -> PointSpec:
    """The point that follows `earlier`. A capacity search gives its own `count` of conversations."""
    s = variant.settings
    check_images(s, dataset)
    timed = _goes_on(s, dataset) and not count
    if dataset.trace:
        dataset = _played(s, key, dataset, count)
    count, rounds = len(chains(dataset.trace)) or count or conversations_wanted(s, key), 1
    most = (_most_conversations(s, key) or MAX_REQUESTS // s.turns) if timed else 0
    first_row = next_row(s, earlier)
    count, warnings = _fit_to_rows(s, count, first_row, len(dataset.rows))
    if s.command == "sweep" and s.turns == 1 and s.num_prompts is None and s.duration is None:
        count, rounds = count // s.test_round, s.test_round
    if timed and dataset.rows:
        count = min(count, len(dataset.rows))
    longest, total = _tokens(s, key, dataset, count * rounds)
    spec = PointSpec(
        **axes(key),
        id=point_id(len(earlier), key),
        settings=s,
        most_sessions=min(key.concurrency or _OPEN_LOOP_BATCH, max(count, most)),
        longest_request_tokens=longest,
        warnings=(*variant.warnings, *warnings),
        conversations=count,
        most_conversations=most,
        rounds=rounds,
        dataset=dataset,
    )
    unmeasured = math.prod(warmup_size(spec)) + (2 * s.num_prefixes if s.shared_prefix else 0)
    requests = (len(dataset.trace) or count * rounds * s.turns) + unmeasured
    # A server's whole requests are never held as tokens.
    _check_size(spec, requests, 0 if s.whole_requests and s.uses_server else total + unmeasured * longest)
    rows_per_repeat = count if keeps_cache(s) else 0
    prompts = PromptRange(next_serial(earlier), requests, _SERIALS_PER_RESUME, first_row, rows_per_repeat)
    return replace(spec, prompt_range=prompts)


def _played(s: Settings, key: PointKey, dataset: Dataset, count: int | None) -> Dataset:
    """The point's part of a trace. One without times is gone round only where a search or a rate needs more."""
    count = count or conversations_wanted(s, key)
    if s.command != "capacity" and not (key.rate and s.duration):
        count = min(count, len(chains(dataset.trace)))
    return played(dataset, s, speed_of(s, key), count)


def speed_of(s: Settings, key: PointKey) -> float:
    return key.replay_speed or s.replay_speeds[0]


def _fit_to_rows(s: Settings, count: int, first_row: int, rows: int) -> tuple[int, Warnings]:
    if not rows:
        return count, []
    warnings = []
    if count > rows and s.command == "throughput" and s.duration is None:
        message = f"{s.dataset} has {rows:,} usable rows, so {rows:,} are sent and not {count:,} (-n)."
        warnings.append(("dataset_short", message))
        count = rows
    if first_row + count * (s.repeat if keeps_cache(s) else 1) > rows:
        message = (
            f"{s.dataset} has only {rows:,} usable rows, so prompts may be sent more than once and a prefix "
            "cache would flatter the result. Use a larger file, or turn that cache off."
        )
        warnings.append(("prompts_reused", message))
    return count, warnings


def _tokens(s: Settings, key: PointKey, dataset: Dataset, count: int) -> tuple[int, int]:
    """The longest request with its output and history, and a bound on all tokens of the point."""
    if dataset.trace:
        sizes = [request.prompt_tokens + request.output_tokens for request in dataset.trace]
        return max(sizes), sum(sizes)
    slack = 0 if key.prompt_tokens or s.skip_tokenize else _TOKENIZING_SLACK
    if dataset.rows:
        sizes = [row_tokens(row) for row in dataset.rows]
        mean = s.shared_prefix + sum(sizes) // len(sizes)
        return s.shared_prefix + max(sizes) + slack, count * mean
    prompt, output = (
        key.prompt_tokens or s.random_input_len or 1,
        key.completion_tokens or s.random_output_len or 1,
    )
    size = prompt + output + (s.turns - 1) * ((s.turn_tokens or prompt) + output)
    return size + (slack if s.text_source else 0), count * size


def _check_size(spec: PointSpec, requests: int, tokens: int) -> None:
    if spec.longest_request_tokens > MAX_REQUEST_TOKENS:
        raise UsageError(
            f"point {spec.id} has a request of {spec.longest_request_tokens:,} tokens with its output, "
            f"and the limit is {MAX_REQUEST_TOKENS:,}. Shorten it."
        )
    fewer = "Ask for fewer or shorter requests."
    if max(requests, spec.most_conversations * spec.settings.turns) > MAX_REQUESTS:
        raise UsageError(f"point {spec.id} has more requests than the limit of {MAX_REQUESTS:,}. {fewer}")
    needed, present = tokens * _BYTES_PER_TOKEN + requests * _BYTES_PER_REQUEST, psutil.virtual_memory().total
    if needed > present:
        raise UsageError(
            f"the {requests:,} requests of point {spec.id} would take about {needed / 2**30:,.0f} GiB of "
            f"host memory, and the limit is this machine's {present / 2**30:,.0f} GiB. {fewer}"
        )
