"""Every flag, CSV column, JSON key and Python name of a release is still there.

`public-names/` holds one file for each release. Never edit one. At a release, add the output of
`python -m tests.e2e.test_public_names`.
"""

import json
import tempfile
from pathlib import Path

import msgspec
import pytest

import profile_generation
from profile_generation import Point, Run
from profile_generation.analysis.compare.result import Comparison
from profile_generation.cli.main import MEASURING_COMMANDS, OTHER_COMMANDS, other_parser
from profile_generation.cli.measure import build_parser
from profile_generation.predict.answer import Answer, VariantAnswer
from profile_generation.predict.capacity import PredictedCapacity
from profile_generation.predict.outcome import FIGURES
from profile_generation.predict.prediction import Estimate
from profile_generation.predict.variants import PredictedPoint, Variant
from profile_generation.protocol.names import FACTS, SERIES, WARNINGS
from profile_generation.report import csv_file
from profile_generation.report.csv_file import write_results
from profile_generation.report.prediction_json import prediction_json
from profile_generation.report.table import Column
from profile_generation.report.throughput_csv import append_throughput
from profile_generation.settings.settings import OPTIONS
from profile_generation.store.schema.run import Notice
from profile_generation.worker.request import Request
from profile_generation.workload.key import PointKey

RELEASES = sorted(Path(__file__).with_name("public-names").glob("*.json"))


def keys_of(kind, path="", enclosing=()):
    """The dotted path of every key in a type's JSON, with the class that has it.

    A type that holds itself is entered once. A key that begins with an underscore is not public.
    """
    if isinstance(kind, msgspec.inspect.StructType) and kind.cls not in enclosing:
        for field in (field for field in kind.fields if field.encode_name[0] != "_"):
            yield path + field.encode_name, kind.cls
            yield from keys_of(field.type, f"{path}{field.encode_name}.", (*enclosing, kind.cls))
    inner = [getattr(kind, name, None) for name in ("item_type", "value_type")]
    for each in filter(None, [*inner, *getattr(kind, "types", ())]):
        yield from keys_of(each, path, enclosing)


def methods_of(classes):
    """What these classes offer besides their fields."""
    return sorted(
        f"{each.__name__}.{name}"
        for each in set(classes)
        for name in dir(each)
        if name[0] != "_" and name not in each.__struct_fields__
    )


def header_of(write):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "table.csv"))
        return Path(folder, "table.csv").read_text().splitlines()[0].split(",")


def prediction_keys():
    """Those of a point and of a capacity, with every axis. Most of `model` is free to change, and is left out."""
    key = PointKey(replay_speed=1, image_size="1x1")
    point = PredictedPoint(key, dict.fromkeys(FIGURES, Estimate(1, 1, 1)), [Notice("", "")])
    capacity = PredictedCapacity("rate", "found", point, load=Estimate(1, 1, 1))
    variant = VariantAnswer(Variant(key, [], None, None, []), [point], [capacity])
    whole = json.loads(prediction_json(Answer(Run(), None, [variant], [])))
    whole["model"] = {name: whole["model"][name] for name in ("simulated", "measure_next")}

    def paths(value, path=""):
        for each in value if isinstance(value, list) else [value]:
            for name, inner in each.items() if isinstance(each, dict) else ():
                yield from (path + name, *paths(inner, f"{path}{name}."))

    return list(paths(whole))


def public_names():
    parsers = {command: build_parser(command) for command in MEASURING_COMMANDS}
    parsers |= {command: other_parser(command) for command in OTHER_COMMANDS}
    run_keys = dict(keys_of(msgspec.inspect.type_info(Run)))
    point = profile_generation.load_run(Path(__file__).with_name("format-1")).points[0]
    return {
        **{
            f"flags of {command}": [flag for action in parser._actions for flag in action.option_strings]
            for command, parser in parsers.items()
        },
        "settings": list(OPTIONS),
        "results.csv": header_of(lambda path: write_results(Run(), path)),
        "throughput.csv": header_of(lambda path: append_throughput(Run(), [Point(id="")], path)),
        "run.json": list(run_keys),
        "compare --json": list(dict(keys_of(msgspec.inspect.type_info(Comparison)))),
        "predict --json": prediction_keys(),
        "Python": profile_generation.__all__,
        "methods": methods_of(run_keys.values()),
        "Point.requests()": [name for name in point.requests() if not name.startswith("fact_")],
        "Point.chunks()": list(point.chunks()),
        "facts": list(FACTS),
        "series": list(SERIES),
        "warnings": list(WARNINGS),
        "request": sorted(name for name in {*Request.__annotations__, *vars(Request)} if name[0] != "_"),
    }


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_a_release_keeps_its_names(release):
    now = public_names()
    for group, names in json.loads(release.read_text()).items():
        assert [name for name in names if name not in now[group]] == [], group


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("table", ["results.csv", "throughput.csv"])
def test_a_release_keeps_its_columns_in_their_places(release, table):
    columns = json.loads(release.read_text())[table]
    assert public_names()[table][: len(columns)] == columns


def test_a_run_offers_no_method_by_accident():
    """A helper on a class of run.json would be public. Write it as a function."""
    offered = [
        "Point.chunks",
        "Point.engine",
        "Point.requests",
        "Point.simulated",
        "Run.table",
    ]
    assert public_names()["methods"] == offered


def test_a_new_column_in_an_early_topic_moves_no_other(monkeypatch):
    run = Run(points=[Point(id="", varied={"tp": 2})])
    before = header_of(lambda path: write_results(run, path))
    monkeypatch.setattr(csv_file, "COLUMNS", [Column("new", lambda _: 1, since=(99, 0)), *csv_file.COLUMNS])
    assert "tp" in before and header_of(lambda path: write_results(run, path)) == [*before, "new"]


if __name__ == "__main__":
    print(json.dumps(public_names(), indent=1))
