"""The Python API. Its `Run` and `Point` are those of run.json, with the methods that need the layers above."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import field
from msgspec.structs import asdict

from profile_generation.analysis import rows
from profile_generation.errors import UsageError
from profile_generation.launch import measure
from profile_generation.report import notebook
from profile_generation.report.columns import result_columns
from profile_generation.store import folder
from profile_generation.store.schema import run as schema
from profile_generation.sweep.resume import gather_settings

__all__ = ["Point", "Run", "UsageError", "load_run", "profile"]


class Point(schema.Point, kw_only=True, dict=True):
    """One row of the results. Its figures pool those of its repeats.

    `requests()` and `chunks()` read its recordings, so the run's folder must still be there.
    """

    def requests(self) -> dict[str, list[Any]]:
        """A row for each measured request, as columns for `pandas.DataFrame` or `polars.DataFrame`.

        A latency is None where it enters no figure, so its column's linear quantiles are the reported ones.
        Moments are milliseconds from the start of the request's repeat.
        """
        return rows.request_columns(self._saved_in(), self)

    def chunks(self) -> dict[str, list[Any]]:
        """A row for each chunk, which `request` joins to `requests()`.

        ITL has a sample for each token: repeat `itl_ms` by `tokens` to get the reported quantiles.
        """
        return rows.chunk_columns(self._saved_in(), self)

    def _saved_in(self) -> schema.Run:
        """Its run, without the points. That is no field, since it must stay out of JSON and of `==`."""
        if not isinstance(run := vars(self).get("_run"), schema.Run):
            raise UsageError(f"point {self.id} has no run folder. Take it from load_run() or profile().")
        return run

    def __repr__(self) -> str:
        return notebook.point_repr(self)

    # A Struct's own copy and pickle keep only the fields.
    def __reduce__(self) -> tuple[Any, ...]:
        return _point, (asdict(self), vars(self).get("_run"))

    def __copy__(self) -> Point:
        return _point(asdict(self), vars(self).get("_run"))


class Run(schema.Run, kw_only=True):
    """A run's settings, its environment and every point, as in run.json."""

    points: list[Point] = field(default_factory=list)  # type: ignore[assignment]

    def table(self) -> dict[str, list[Any]]:
        """The columns of results.csv, unrounded, for `pandas.DataFrame` or `polars.DataFrame`."""
        return result_columns(self)

    def __repr__(self) -> str:
        return notebook.run_repr(self)

    def _repr_html_(self) -> str:
        return notebook.run_html(self)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, or its run.json."""
    return _public(folder.load_run(path))


def profile(model: str | os.PathLike[str], **settings: Any) -> Run:
    """Run the grid sweep. Keywords are the long flags in snake_case, such as `concurrency=[1, 16]`.

    A point that fails is a result: look at each `status`. Bad input raises `UsageError`.
    """
    config = settings.pop("config", None)
    given = _without_numpy({"model": model, **settings})
    gathered = gather_settings("sweep", given, config and os.fspath(config))
    if gathered.dry_run:
        raise UsageError("dry_run makes no run to return. Use the command line's --dry-run.")
    return _public(measure(gathered))


def _public(run: schema.Run) -> Run:
    saved_in = schema.Run(command=run.command, settings=run.settings, given=run.given, path=run.path)
    fields = asdict(run)
    fields["points"] = [_point(asdict(point), saved_in) for point in run.points]
    return Run(**fields)


def _point(fields: dict[str, Any], saved_in: schema.Run | None) -> Point:
    point = Point(**fields)
    vars(point)["_run"] = saved_in
    return point


def _without_numpy(value: Any) -> Any:
    """The value with plain lists and numbers for whatever numpy can read, such as a pandas column."""
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind == "f":  # by way of its digits, or a float32's 0.1 would be 0.10000000149
            array = array.astype(str).astype(float)
        value = array.tolist()
    if isinstance(value, Mapping):
        return {_without_numpy(key): _without_numpy(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_without_numpy, value))
    return value
