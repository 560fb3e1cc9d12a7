"""Flags for real traffic, shapes of load and objectives."""

from __future__ import annotations

from dataclasses import dataclass

from profile_generation.settings.option import option
from profile_generation.settings.values import switch


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    use_uvloop: bool = option(False, switch, "run an async engine's sessions on uvloop")
