"""Per-token latency and memory profiler for LLM inference.

The names in `__all__` are the whole Python API; every module is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from profile_generation.errors import UsageError
from profile_generation.version import __version__ as __version__

if TYPE_CHECKING:
    from profile_generation.api import Point, Run, load_run, profile

__all__ = ["Point", "Run", "UsageError", "load_run", "profile"]


if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        # The rest is imported on first use, because `--help`, and workers without our dependencies, import this too.
        if name in __all__:
            return getattr(importlib.import_module("profile_generation.api"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """Lets a prompt complete the names that are not imported yet."""
    return [*__all__, "__version__"]
