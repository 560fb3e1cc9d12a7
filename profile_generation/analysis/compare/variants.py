"""`--by`: which variants of one run are set against which."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from profile_generation.analysis.compare.compared_run import ComparedRun
from profile_generation.errors import UsageError, did_you_mean
from profile_generation.settings.settings import parse_value, setting_name
from profile_generation.settings.values import key_name, scalar


@dataclass(frozen=True)
class Split:
    """A varied key, the value that is the baseline, and its other values in the run's order."""

    key: str
    baseline: Any
    others: list[Any]

    def named(self, value: Any) -> str:
        return str(value) if self.key == "variant" else f"{self.key}={value}"


def split(compared: ComparedRun, typed_key: str, typed_baseline: str | None) -> Split:
    """What `--by` and `--baseline` mean in this run, however they are spelled."""
    if compared.from_csv and compared.run.command != "throughput":
        raise UsageError(f"--by: {compared.name} is a CSV, which lacks the repeats. Name the run's folder.")
    varied = [point.varied for point in compared.run.points]
    keys = list(dict.fromkeys(key for each in varied for key in each))
    if not keys:
        raise UsageError(
            f"--by {typed_key}: {compared.name} has no variants. Measure with --vary KEY=A,B or a config's "
            "'variants', or name two runs and leave --by out."
        )
    key = _key(typed_key, keys)
    values = list({str(each[key]): each[key] for each in varied if key in each}.values())
    if len(values) < 2:
        raise UsageError(f"--by {key}: its only value in this run is {values[0]}. Measure two or more.")
    baseline = values[0] if typed_baseline is None else _value(typed_baseline, key, values)
    return Split(key, baseline, [value for value in values if value is not baseline])


def _key(typed: str, keys: list[str]) -> str:
    def plain(key: str) -> str:
        return "variant" if key_name(key) == "variants" else setting_name(key) or key_name(key)

    if found := [key for key in keys if key == typed] or [key for key in keys if plain(key) == plain(typed)]:
        return found[0]
    raise UsageError(
        f"--by {typed}: the run did not vary that.{did_you_mean(typed, keys)} "
        f"Use {' or '.join(f'--by {key}' for key in keys)}."
    )


def _value(typed: str, key: str, values: list[Any]) -> Any:
    """The value as it is shown, else as `--vary` would have read it, else in any letter case."""
    found = [value for value in values if str(value) == typed]
    with suppress(UsageError, ValueError):
        meant = parse_value(name, typed) if (name := setting_name(key)) else scalar(typed)
        found += [value for value in values if value == meant]
    found += [value for value in values if str(value).casefold() == typed.strip().casefold()]
    if not found:
        listed = ", ".join(map(str, values))
        raise UsageError(f"--baseline {typed}: {key} has no such value. Choose one of {listed}.")
    return found[0]
