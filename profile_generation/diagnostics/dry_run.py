"""`--dry-run`: the points, the loads, the engine settings and the predicted memory."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from profile_generation.backends.memory import HOST_OVERHEAD_BYTES, OVERHEAD_BYTES, Prediction, Room, Verdict
from profile_generation.backends.resolve import gpus_needed, installed_or_newest
from profile_generation.backends.table import backend_of
from profile_generation.checkpoint.checkpoint import Checkpoint
from profile_generation.checkpoint.footprint import unpredictable_parallelism
from profile_generation.checkpoint.layers import Layer
from profile_generation.placement.gpus import chosen_gpus
from profile_generation.report.table import ABSENT, Table, size
from profile_generation.settings.secrets import redact
from profile_generation.settings.settings import Settings
from profile_generation.sweep.sizing import engine_options, model_loads
from profile_generation.system.gpus import GpuInventory, gpu_inventory
from profile_generation.worker.engines.options import AT_LEAST
from profile_generation.workload.key import PointKey, describe, name_of
from profile_generation.workload.replay import duration_text
from profile_generation.workload.spec import PointSpec

_MEANINGS = {
    Verdict.QUEUES: "the KV pool or max_batch_size holds fewer requests than are in flight, so some wait",
    Verdict.TOO_LONG: "one request is more than the context or the whole KV pool holds, so it fails or is cut short",
    Verdict.NO_LOAD: "the weights and a KV pool do not fit; try {smaller_model}",
}


@dataclass(frozen=True)
class _Engine:
    """One variant, and the points that run on it."""

    name: str
    specs: list[PointSpec]
    options: dict[str, Any]
    prediction: Prediction | None
    notes: list[str]


def dry_run(settings: Settings, specs: list[PointSpec]) -> list[Table]:
    look = functools.cache(lambda: gpu_inventory(chosen_gpus(settings) or ()))
    groups = itertools.groupby(specs, key=lambda spec: spec.varied)
    engines = [_engine(list(group), specs, look) for _, group in groups]
    tables = [_settings_table(engines), _memory_table(engines), _points_table(settings, engines, specs)]
    return [table for table in tables if table.rows]


def _engine(own: list[PointSpec], specs: list[PointSpec], look: Callable[[], GpuInventory]) -> _Engine:
    settings, backend = own[0].settings, backend_of(own[0].settings.backend)
    name = describe(PointKey(varied=own[0].varied)) or settings.backend
    options = {} if settings.uses_server else engine_options(own[0], specs)
    if isinstance(backend.memory_rule, str):
        unused = ", so --gpu-memory has no effect" if settings.gpu_memory else ""
        note = f"No memory is predicted{unused}: {backend.memory_rule}."
        return _Engine(name, own, options, None, [note])
    full = installed_or_newest(settings).options_for_memory(options)
    if reason := backend.why_unpredictable(full):
        return _Engine(name, own, options, None, [f"No memory is predicted: {reason}."])
    if spread := unpredictable_parallelism(full):
        note = f"No memory is predicted with --{spread} above 1: how it places a model varies by release."
        return _Engine(name, own, options, None, [note])
    prediction = backend.memory_rule(settings.model, full, backend.layout, _room(settings, look))
    longest_tokens = max(spec.longest_request_tokens for spec in own)
    return _Engine(name, own, options, prediction, _notes(settings, prediction, longest_tokens))


def _room(settings: Settings, look: Callable[[], GpuInventory]) -> Room | None:
    asked = settings.asked_options()
    device = asked.get("device", asked.get("device_type"))
    count, on_cpu = gpus_needed(settings), device == "cpu"
    if settings.gpu_memory and not on_cpu:
        return Room(settings.gpu_memory, f"{count} × {size(settings.gpu_memory)}, as --gpu-memory says")
    if settings.ray or device not in (None, "cuda", "cpu"):
        return None
    chosen = chosen_gpus(settings) if settings.gpus else None
    gpus = [gpu for uuid in chosen for gpu in look().gpus if gpu.uuid == uuid] if chosen else look().visible
    if (free := backend_of(settings.backend).host_bytes(device, bool(gpus))) is not None:
        note = ", since --device cpu leaves --gpu-memory nothing to size" if settings.gpu_memory else ""
        return Room(free, f"this host's {size(free)} of free memory, on the CPU{note}", on_cpu=True)
    used = gpus[: count * settings.parallel]
    if not used or on_cpu or any(gpu.total_bytes is None for gpu in used):
        return None
    takens = [0 if settings.wait_for_idle else gpu.used_bytes or 0 for gpu in used]
    free, taken = min(((gpu.total_bytes or 0) - taken, taken) for gpu, taken in zip(used, takens))
    lacking = f"it needs {count} GPUs and finds {len(used)}" if len(used) < count else None
    names = ", ".join(dict.fromkeys(gpu.name or "GPU" for gpu in used))
    return Room(
        free, f"{min(count, len(used))} × {names} with {size(free)} free", lacking=lacking, taken_bytes=taken
    )


def _notes(settings: Settings, prediction: Prediction, longest_tokens: int) -> list[str]:
    held, room = prediction.held, prediction.room
    notes = _model_notes(settings.model, held.checkpoint)
    if held.draft:
        notes += _model_notes(str(prediction.options["speculative_draft_model"]), held.draft.checkpoint)
        notes.append("The draft model's weights and KV cache are counted whole on one GPU.")
    shape = held.checkpoint.shape
    if shape and held.multi_token_prediction:
        notes.append(f"Its {shape.draft_layers} multi-token prediction layers are counted.")
    if shape and held.tp > shape.kv_heads and not shape.latent:
        notes.append(f"tp={held.tp} exceeds its {shape.kv_heads} KV heads, so each is held more than once.")
    if reserved := prediction.reserved_state_bytes:
        notes.append(
            f"The states of a full batch take {size(reserved)} beside the KV pool, whatever the load."
        )
    elif prediction.state_bytes:
        notes.append("Each request's state is counted in the KV pool.")
    if held.checkpoint.fp8_cache and not held.quant_policy:
        notes.append(
            f"Its quantizer asks for an FP8 cache, but with these settings the cache is {held.dtype}."
        )
    if shape and shape.windowed_layers and prediction.window_note:
        notes.append(prediction.window_note)
    if (positions := held.checkpoint.max_positions) and longest_tokens > positions:
        beyond = prediction.beyond_positions
        notes.append(f"The model's own context is {positions:,} tokens. Longer requests {beyond}.")
    if prediction.rule_note:
        notes.append(prediction.rule_note)
    if prediction.obstacle:
        notes.append(f"It will not load: {prediction.obstacle}.")
    if prediction.weights_bytes is None:
        return notes
    if room is None:
        return [*notes, "No GPU here to predict for. Give the size of one, as in --gpu-memory 80GiB."]
    overhead = HOST_OVERHEAD_BYTES if room.on_cpu else OVERHEAD_BYTES
    what = "the libraries" if room.on_cpu else "CUDA's context and workspace on each GPU"
    return [*notes, f"Predicted for {room.description}. Ranges allow {_range(overhead, size)} for {what}."]


def _model_notes(model: str, checkpoint: Checkpoint) -> list[str]:
    shape = checkpoint.shape
    if shape is None and checkpoint.weights is None:
        return [f"{model}: no memory is predicted, because {checkpoint.shape_absent}."]
    facts = [f"weights {checkpoint.weights_source}"]
    if checkpoint.quant_method:
        facts.append(f"{checkpoint.quant_method} weights are counted as stored")
    if shape is None:
        facts.append(f"no KV figure, because {checkpoint.shape_absent}")
    elif shape.latent:
        facts.append("latent attention, whose cache every GPU holds whole")
    elif shape.kv_heads < shape.heads:
        counts = " or ".join(map(str, sorted({each.kv_heads for each in shape.attentions})))
        facts.append(f"{shape.heads} heads share {counts} KV heads")
    if shape:
        traits = Counter(trait for layer in shape.layers for trait in _traits(layer))
        facts += [f"{trait} in {layers} of {len(shape.layers)} layers" for trait, layers in traits.items()]
    if shape and shape.matrices and (experts := shape.matrices.experts):
        facts.append(f"all {experts.count} experts are resident, {experts.per_token} run a token")
    return [f"{model}: {'; '.join(facts)}."]


def _traits(layer: Layer) -> list[str]:
    """How a layer's cache differs from that of full attention."""
    traits = ["a state for each request"] if layer.state else []
    if layer.attention is None:
        return traits or ["no cache"]
    if window := layer.attention.window:
        traits.append(f"a {'chunk' if layer.kind == 'chunked_attention' else 'window'} of {window:,} tokens")
    return [*traits, "an index key for each token"] if layer.attention.index_dim else traits


def _range(values: Sequence[float | None], show: Callable[[float], str]) -> str:
    known = sorted(value for value in values if value is not None)
    return " to ".join(dict.fromkeys(map(show, known))) if known and len(known) == len(values) else ABSENT


def _settings_table(engines: list[_Engine]) -> Table:
    rows = []
    for engine in engines:
        settings = engine.specs[0].settings
        shown = redact("engine_option", engine.options)
        if settings.uses_server:
            where = {name: redact(name, getattr(settings, name)) for name in ("url", "server_cmd")}
            shown = {name: value for name, value in where.items() if value}
        words = [f"{name.rstrip('_')}={value}" for name, value in shown.items() if name != AT_LEAST]
        words += [f"{name}≥{least}" for name, least in shown.get(AT_LEAST, {}).items() if name not in shown]
        rows.append([engine.name, settings.backend, settings.model, " ".join(words)])
    headers = ["variant", "backend", "model", "settings"]
    first = 0 if engines and engines[0].specs[0].varied else 1
    notes = ["Whatever is not listed keeps the engine's default."]
    if any("≥" in row[-1] for row in rows):
        notes.append("A size with ≥ is the engine's default too, unless that is less.")
    return Table("Engine settings", headers[first:], [row[first:] for row in rows], notes)


def _memory_table(engines: list[_Engine]) -> Table:
    rows = []
    has_state = any(engine.prediction and engine.prediction.state_bytes for engine in engines)
    for engine in engines:
        if (found := engine.prediction) is None:
            continue
        token_bytes = found.kv_bytes_per_token
        pools = [found.pool_tokens(free) for free in found.free_bytes()]
        pool_bytes = [None if tokens is None else tokens * (token_bytes or 0) for tokens in pools]
        sizes = [size(found.weights_bytes), size(token_bytes)]
        sizes += [size(found.state_bytes)] if has_state else []
        dtype = ABSENT if found.weights_bytes is None and token_bytes is None else found.held.dtype
        rows.append([engine.name, dtype, *sizes, _range(pool_bytes, size), _range(pools, "{:,}".format)])
    headers = [
        "engine",
        "dtype",
        "weights",
        "KV a token",
        *(["state a\nrequest"] if has_state else []),
        "KV pool",
        "KV pool\ntokens",
    ]
    notes = _merged([engine for engine in engines if engine.prediction])
    on_cpu = all(e.prediction.room and e.prediction.room.on_cpu for e in engines if e.prediction)
    return Table("Predicted memory" + ("" if on_cpu else ", on each GPU"), headers, rows, notes)


def _merged(engines: list[_Engine], total: int | None = None) -> list[str]:
    """Each note once, naming the variants where it does not hold for all."""
    holders: dict[str, list[str]] = {}
    for engine in engines:
        for note in dict.fromkeys(engine.notes):
            holders.setdefault(note, []).append(engine.name)
    everyone = total or len(engines)
    return [
        note if len(names) == everyone else f"{', '.join(names)}: {note}" for note, names in holders.items()
    ]


def _verdicts(spec: PointSpec, found: Prediction | None) -> list[Verdict]:
    return found.verdicts(spec.most_sessions, spec.longest_request_tokens) if found else []


def _point_row(spec: PointSpec, found: Prediction | None) -> list[str]:
    sessions, length = spec.most_sessions, spec.longest_request_tokens
    row = [name_of(spec), f"{sessions:,}", f"{length:,}"]
    if found is None:
        return [*row, ABSENT, ABSENT]
    each_bytes = found.request_bytes(length)
    need = ABSENT if each_bytes is None else size(sessions * each_bytes)
    words = {verdict: verdict.value for verdict in Verdict}
    if not _is_exact(spec):
        need, words[Verdict.QUEUES] = need if each_bytes is None else f"≤ {need}", "may queue"
    return [*row, need, " or ".join(words[verdict] for verdict in _verdicts(spec, found)) or "unknown"]


def _is_exact(spec: PointSpec) -> bool:
    """With drawn lengths or an arrival rate, its sessions and its length are only upper bounds."""
    return spec.prompt_tokens is not None and spec.rate is None


def _points_table(settings: Settings, engines: list[_Engine], specs: list[PointSpec]) -> Table:
    points = [(spec, engine.prediction) for engine in engines for spec in engine.specs]
    rows = [_point_row(*point) for point in points]
    meanings = (
        f"{verdict.value}: {why.format(smaller_model=found.smaller_model)}."
        for verdict, why in _MEANINGS.items()
        for spec, found in points
        if found and verdict in _verdicts(spec, found) and (verdict is not Verdict.QUEUES or _is_exact(spec))
    )
    notes = list(dict.fromkeys(meanings))
    if any(len(_verdicts(*point)) > 1 for point in points):
        notes.append("Where there are two verdicts, the overhead decides.")
    notes += _merged([engine for engine in engines if not engine.prediction], len(engines))
    replays_s = dict.fromkeys(spec.dataset.trace[-1].start_s or 0 for spec in specs if spec.dataset.timed)
    notes += [
        f"Each replay lasts {duration_text(each)}, until its last request is sent." for each in replays_s
    ]
    if settings.command == "capacity":
        notes.append("These are the ends of the search. Which points lie between depends on the results.")
        title = "Dry run: the bounds of the capacity search"
        if settings.repeat > 1:
            notes.append(f"Each search runs {settings.repeat} times, in a fresh process.")
    else:
        repeats = f" × {settings.repeat} repeats" if settings.repeat > 1 else ""
        loaded = [spec for spec in specs if not spec.settings.url]  # a running server has its model
        loads = _counted(model_loads(loaded) if loaded else 0, "model load")
        title = f"Dry run: {_counted(len(specs), 'point')}{repeats}, {loads}"
    width = 5 if any(engine.prediction for engine in engines) else 3
    headers = ["point", "requests\nin flight", "tokens in the\nlongest", "KV need", "verdict"]
    return Table(
        title, headers[:width], [row[:width] for row in rows], [*notes, "Nothing was loaded or saved."]
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
