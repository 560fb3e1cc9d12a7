"""What ran and on what, and how to run it again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from profile_generation.analysis.nodes import engine_text
from profile_generation.protocol.scrubbing import REDACTED
from profile_generation.settings.config import CONFIG_FILE, command_line, saved_config_text
from profile_generation.store.schema.run import Run


@dataclass(frozen=True)
class Recipe:
    """All that a reader needs who has the report and not the run's folder."""

    command: str
    #: The text of the config file that the command reads, where flags cannot say it all.
    config: str | None
    notes: list[str]


def recipe(run: Run) -> Recipe:
    command = command_line(run.command, run.settings, run.given)
    needs_file = "variants" in run.given and bool(run.settings.get("variants"))
    config = saved_config_text(run.command, run.settings, run.given) if needs_file else None
    notes = [f"Save this as {CONFIG_FILE}, and run the command beside it."] if config else []
    if REDACTED in command + (config or ""):
        notes.append(f"Secrets are not saved. Put yours where it says {REDACTED}.")
    return Recipe(command, config, notes)


def distinct(words: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, words)))


def setup(run: Run) -> dict[str, str]:
    repeats = [repeat for point in run.points for repeat in point.repeats]
    engines = distinct(map(engine_text, repeats))
    machines = [repeat.hardware for repeat in repeats if repeat.hardware] or [run.environment.hardware]
    gpus = [Counter(gpu.name or "GPU" for gpu in point.memory.gpus) for point in run.points]
    facts = {
        "Engine": engines or distinct(point.backend for point in run.points),
        "GPUs": distinct(f"{count}× {name}" for used in gpus for name, count in used.items()),
        "Driver": distinct(machine.driver for machine in machines),
        "CPU": distinct(
            f"{m.cpu}, {m.cpu_count} cores" if m.cpu and m.cpu_count else m.cpu for m in machines
        ),
        "System": distinct(machine.platform for machine in machines),
        "Python": [run.environment.python],
        "Profiler": [run.environment.version],
        "Started": [run.environment.started.replace("T", " ", 1)],
    }
    return {name: "; ".join(values) for name, values in facts.items() if any(values)}
