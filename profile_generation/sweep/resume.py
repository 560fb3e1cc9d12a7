"""Whether a folder may take a run: empty for a new one, or holding the same run for `--resume`."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from profile_generation.analysis.nodes import engine_text
from profile_generation.errors import UsageError
from profile_generation.settings.config import CONFIG_FILE, read_config, saved_form
from profile_generation.settings.option import flag
from profile_generation.settings.settings import OPTIONS, Settings, known_name, make_settings, parse_value
from profile_generation.store.folder import RESULTS_FILE, RUN_FILE, load_run
from profile_generation.store.schema.run import Notice, Point, Repeat, Run

#: A resumed run may move to a cluster, or off one: a place that is given replaces the saved one.
_REPLACES = {"ray": ("parallel", "gpus"), "parallel": ("ray",), "gpus": ("ray",)}


def saved_run(settings: Settings) -> Run | None:
    """The run that `--resume` goes on with; None for a new one."""
    if settings.out is None:
        return None
    if not Path(settings.out, RUN_FILE).is_file():
        for name in (CONFIG_FILE, RESULTS_FILE, "report.html"):
            if os.path.exists(os.path.join(settings.out, name)):
                raise UsageError(f"a run in {settings.out} would overwrite its {name}. Choose another --out.")
        return None
    if settings.resume:
        return load_run(settings.out)
    if _never_loaded(load_run(settings.out)):
        return None
    raise UsageError(
        f"{settings.out} already holds a run. Add --resume to go on with it, or choose another --out."
    )


def _never_loaded(run: Run) -> bool:
    """Whether the run ended at its first load, as after a mistyped model, and so holds nothing to lose."""
    tried = [repeat for point in run.points for repeat in point.repeats if repeat.status != "pending"]
    is_first = len(tried) == 1 or (bool(tried) and run.command == "capacity")  # it tries each variant
    return is_first and all(repeat.status == "failed" and repeat.engine is None for repeat in tried)


def with_seed(settings: Settings, saved: Run | None, uses_server: bool) -> Settings:
    """Settle the seed. It is random for a server, whose cache may still hold an earlier run's prompts."""
    if "seed" in settings.given:
        return settings
    seed = saved.settings.get("seed") if saved else secrets.randbelow(2**31) if uses_server else 0
    return dataclasses.replace(settings, seed=seed)


def check_same_settings(saved: Run, settings: Settings) -> None:
    if saved.command != settings.command:
        raise UsageError(
            f"{settings.out} holds a run of {saved.command}, not {settings.command}. Choose another --out."
        )
    _refuse(
        [
            f"{'MODEL' if name == 'model' else flag(name)} was {saved.settings[name]!r}, now {value!r}"
            for name, value in saved_form(settings).items()
            if OPTIONS[name].affects_results and saved.settings.get(name, value) != value
        ]
    )


def check_same_backend(saved: Point, planned: Point) -> None:
    """Refuse a resume in which `auto` takes another engine."""
    if saved.backend != planned.backend:
        _refuse([f"--backend was {saved.backend}, now {planned.backend}"])


def changes_since_resume(run: Run, point: Point, repeat: Repeat) -> list[Notice]:
    """Warnings of changes that flags do not show: another release of the engine, or another kind of GPU."""
    found: dict[str, str] = {}
    for other in run.points if run.resumes and repeat.engine else ():
        for earlier in (each for each in other.repeats if each.engine):
            was, now = _gpu_names(earlier), _gpu_names(repeat)
            if was and now and was != now:
                found.setdefault("gpu_changed", f"measured on {now}, but {other.id} on {was}")
            was, now = engine_text(earlier), engine_text(repeat)
            if other.varied == point.varied and was != now:
                found.setdefault("engine_changed", f"measured on {now}, but {other.id} on {was}")
    return [Notice(code, f"{what}. Start a new run to compare rows.") for code, what in found.items()]


def _gpu_names(repeat: Repeat) -> str:
    return " and ".join(sorted({gpu.name for gpu in repeat.memory.gpus if gpu.name}))


def _refuse(differences: list[str]) -> None:
    if differences:
        raise UsageError(
            f"--resume would mix results of different settings: {'; '.join(differences)}. "
            "Use the saved settings (give only --resume and --out), or choose another --out."
        )


def gather_settings(command: str, given: Mapping[str, Any], config: str | None) -> Settings:
    """`given` wins over the config file. `--resume` without a model takes the run's own settings."""
    raw = read_config(config, command) if config else {}
    for key, value in given.items():
        name = known_name(key, command)
        if name in ("engine_option", "vary") and raw.get(name) and value:
            value = parse_value(name, raw[name]) | parse_value(name, value)
        if value is not None:
            raw[name] = value
    settings = make_settings(command, raw)
    if settings.resume and settings.out and not settings.model:
        saved = load_run(settings.out)
        if lost := set(saved.given).difference(saved.settings):
            raise UsageError(
                f"{Path(settings.out, RUN_FILE)} is damaged: it has no setting {min(lost)!r}. "
                "Give the original command line with --resume."
            )
        # With --client-nodes, --ray is no place for the points, and so replaces no other.
        replaces = {} if "client_nodes" in saved.given else _REPLACES
        dropped = {"redo", *(name for new in raw for name in replaces.get(new, ()))}
        kept = {
            name: saved.settings[name]
            for name in saved.given
            if name not in dropped and saved.settings.get(name) != []
        }
        return make_settings(saved.command, kept | raw)
    return settings
