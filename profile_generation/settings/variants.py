"""`--vary` axes and named variants, as the settings of each combination."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from profile_generation.errors import UsageError
from profile_generation.settings.grid import MAX_POINTS
from profile_generation.settings.option import flag
from profile_generation.settings.settings import ENGINE_FLAGS, Settings, known_name, parse_value, setting_name
from profile_generation.settings.values import scalar

_AXES = (*ENGINE_FLAGS, "backend", "python", "model", "api", "top_k", "top_p", "temperature")
#: Settings that may differ only under a variant's name: their values may hold a secret, or describe its hardware.
_NAMED_ONLY = (
    "engine_option",
    "url",
    "metrics_url",
    "server_cmd",
    "extra_body",
    "header",
    "tokenizer",
    "worker_prefix",
    "server_gpus",
    "gpu_hour_price",
)


@dataclasses.dataclass(frozen=True)
class Variant:
    """One combination of `--vary` values and named variants."""

    settings: Settings
    varied: dict[str, Any] = dataclasses.field(default_factory=dict)
    warnings: tuple[tuple[str, str], ...] = ()


def variant_overrides(raw: Mapping[str, Any], command: str) -> dict[str, Any]:
    overrides = {}
    for key, value in raw.items():
        name = known_name(key, command)
        if name not in _AXES + _NAMED_ONLY:
            raise UsageError(
                f"a variant holds engine and server settings; set '{key}' once, for the whole run."
            )
        if value is not None:
            overrides[name] = parse_value(name, value)
    return overrides


def _axis(key: str, raw: object, settings: Settings) -> tuple[str, list[Any]]:
    name = setting_name(key)
    if name is not None and name not in _AXES:
        other = ", or under 'variants' in a config file" if name in _NAMED_ONLY else ""
        raise UsageError(
            f"--vary {key}: only engine flags and options, sampling, backend, python, model and api can vary. "
            f"Give {flag(name)} directly{other}."
        )
    if name in settings.given - {"model"} or key in settings.engine_option:
        raise UsageError(f"{key} is both set and varied. Leave one of the two out.")
    from_text = isinstance(raw, str)
    if isinstance(raw, str):
        raw = [word.strip() for word in raw.split(",")]
    items = raw if isinstance(raw, list | tuple) else [raw]
    if not items or "" in items:
        raise UsageError(f"--vary {key}: a value is missing. Write {key}=A,B.")
    try:
        values = [parse_value(name, item) if name else scalar(item) if from_text else item for item in items]
    except ValueError as expected:
        raise UsageError(f"--vary {key}: expected {expected}.") from None
    if len({str(value).lower() if name == "backend" else repr(value) for value in values}) < len(values):
        raise UsageError(f"--vary {key}: a value is repeated. To measure a point again, use --repeat.")
    return name or key, values


def expand(settings: Settings) -> list[tuple[Settings, dict[str, Any]]]:
    """Each combination's settings, and the values that tell it from the others."""
    axes = dict(_axis(key, raw, settings) for key, raw in settings.vary.items())
    if math.prod(map(len, axes.values())) * max(1, len(settings.variants)) > MAX_POINTS:
        raise UsageError(f"--vary makes more than the limit of {MAX_POINTS:,} points. Use fewer values.")
    named: list[tuple[dict[str, Any], dict[str, Any]]] = [
        ({"variant": title}, variant_overrides(raw, settings.command))
        for title, raw in settings.variants.items()
    ]
    combinations = []
    for title, overrides in named or [({}, {})]:
        if both := overrides.keys() & axes.keys():
            raise UsageError(
                f"variant '{title['variant']}' sets {min(both)}, which is varied too. Leave one out."
            )
        for values in itertools.product(*axes.values()):
            varied = dict(zip(axes, values))
            combinations.append((_applied(settings, overrides, varied), title | varied))
    return combinations


def _applied(settings: Settings, overrides: dict[str, Any], varied: dict[str, Any]) -> Settings:
    changes = overrides | {name: value for name, value in varied.items() if name in _AXES}
    options = {name: value for name, value in varied.items() if name not in _AXES}
    if changes.get("server_cmd", settings.server_cmd):
        options = {}  # they fill the command's placeholders instead
    if options or "engine_option" in changes:
        changes["engine_option"] = settings.engine_option | changes.get("engine_option", {}) | options
    return dataclasses.replace(settings, **changes, given=settings.given | changes.keys())
