"""All settings of a measuring command, and how raw values become them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from profile_generation.errors import UsageError, did_you_mean
from profile_generation.settings.engine import BackendOptions, EngineOptions
from profile_generation.settings.grid import GridOptions, SamplingOptions
from profile_generation.settings.images import ImageOptions
from profile_generation.settings.option import flag, options_of
from profile_generation.settings.run import OutputOptions, PlacementOptions, SupervisionOptions
from profile_generation.settings.server import ServerOptions
from profile_generation.settings.traffic import TrafficOptions
from profile_generation.settings.values import key_name

#: The groups of flags, in the order of `--help`.
GROUPS: dict[str, type[Any]] = {
    "what to measure": GridOptions,
    "output": OutputOptions,
    "backend": BackendOptions,
    "engine settings": EngineOptions,
    "sampling": SamplingOptions,
    "servers": ServerOptions,
    "traffic and objectives": TrafficOptions,
    "images": ImageOptions,
    "long sweeps": SupervisionOptions,
    "GPUs and clusters": PlacementOptions,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(
    GridOptions,
    OutputOptions,
    BackendOptions,
    EngineOptions,
    SamplingOptions,
    ServerOptions,
    TrafficOptions,
    ImageOptions,
    SupervisionOptions,
    PlacementOptions,
):
    """Every flag's parsed value for one command. The flags are declared in the base classes."""

    command: str = "sweep"
    #: The names of the settings that the user set.
    given: frozenset[str] = frozenset()

    @property
    def uses_server(self) -> bool:
        return self.url is not None or self.server_cmd is not None

    def engine_flags(self) -> dict[str, Any]:
        """The engine flags that the user set, in snake_case."""
        return {name: getattr(self, name) for name in ENGINE_FLAGS if name in self.given}

    def asked_options(self) -> dict[str, Any]:
        """What the user set for the engine, whether by a flag or by `--engine-option`."""
        return self.engine_flags() | self.engine_option


OPTIONS = options_of(Settings)
ENGINE_FLAGS = tuple(options_of(EngineOptions))
#: The settings that may hold a secret.
SENSITIVE = (
    "header",
    "url",
    "metrics_url",
    "proxy",
    "ray",
    "extra_body",
    "engine_option",
    "server_cmd",
    "worker_prefix",
    "vary",
    "variants",
)


def setting_name(key: object) -> str | None:
    """The setting that a flag or config key means, however it is spelled."""
    name = key_name(key)
    name = {"async": "async_", "model_path": "model", "output_len": "sharegpt_output_len"}.get(name, name)
    return name if name in OPTIONS else None


def known_name(key: object, command: str) -> str:
    """As `setting_name`, but an unknown key, or one of another command, is an error."""
    name = setting_name(key)
    if name is None:
        valid = [flag(name)[2:] for name, option in OPTIONS.items() if command in option.commands]
        raise UsageError(f"unknown setting '{key}'.{did_you_mean(flag(key_name(key))[2:], valid)}")
    if command not in OPTIONS[name].commands:
        takers = " and ".join(OPTIONS[name].commands)
        raise UsageError(f"{flag(name)} is a setting of {takers}, not of {command}. Leave it out.")
    return name


def parse_value(name: str, raw: object) -> Any:
    try:
        return OPTIONS[name].parse(raw)
    except ValueError as expected:
        if name in SENSITIVE:  # A key must not reach a terminal's log.
            raise UsageError(f"{flag(name)}: expected {expected}.") from None
        shown = " ".join(map(str, raw)) if isinstance(raw, list | tuple) else str(raw)
        raise UsageError(f"{flag(name)}: expected {expected}, got '{shown[:200]}'.") from None


def make_settings(command: str, raw: Mapping[str, Any]) -> Settings:
    """Parse each value on its own; None means "not set". `checks` looks at combinations."""
    given = {}
    for key, value in raw.items():
        name = known_name(key, command)
        if value is not None:
            given[name] = parse_value(name, value)
    defaults = {name: o.defaults[command] for name, o in OPTIONS.items() if command in o.defaults}
    if given.get("warmup_round") == 0:  # there is no request to time, so the sessions start together
        defaults.pop("stagger", None)
    return Settings(**{**defaults, **given}, command=command, given=frozenset(given))
