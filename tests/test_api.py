"""The Python API's tables, reprs and inputs, with real pandas and polars."""

import copy
import csv
import json
import pickle
import shutil
from html.parser import HTMLParser
from pathlib import Path

import msgspec
import numpy as np
import pytest

from profile_generation import Point, Run, UsageError, load_run, profile
from profile_generation.protocol.recorder import CANCELLED
from profile_generation.report.csv_file import write_results
from profile_generation.store.folder import save_run
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_point, new_run

RELEASED = [Path(__file__).parent / "e2e" / name for name in ("format-1", "half-finished-1")]
MARKUP = '<img src=x onerror="alert(1)"> $a$ & b'


def uneven(seed, **facts):
    """Chunks of one to four tokens, with failed, cancelled, buffered and one-chunk requests among them."""
    rng, records = np.random.default_rng(seed), []
    for number in range(30):
        times_ms = number * 7 + rng.exponential(9, rng.integers(1, 9)).cumsum()
        chunks = [(time_ms, int(rng.integers(1, 5))) for time_ms in times_ms]
        kind = {0: {"cause": "http_500"}, 1: {"outcome": CANCELLED}, 2: {"facts": {"buffered": 1}}}
        records.append(request(number * 7, chunks, **kind.get(number % 7, {"facts": dict(facts)})))
    return recording(*records, request(500, [], cause="refused"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run = new_run(tmp_path_factory.mktemp("run"), model=MARKUP)
    repeats = [(uneven(0), None), (None, None), (uneven(1, queue_ms=0.001, status=3), None)]
    add_point(run, repeats, status="partial", varied={"x": 1, "y": 1, "z": MARKUP}, rate=1 / 3)
    reasoning = uneven(2, reasoned=1, first_answer_ms=40)
    add_point(run, [(reasoning, None)], status="partial", varied={"x": 0.5, "y": "auto", "z": {"a": 2**70}})
    add_point(run, [(recording(request(0, [5, 9]), streamed=False), None)], varied={"x": None, "y": True})
    add_point(run, [(None, None)], status="crashed", error=MARKUP)
    save_run(run)
    return Path(run.path)


def by_pandas(columns, name, weights=None):
    import pandas

    frame = pandas.DataFrame(columns)
    values = frame[name].repeat(frame[weights]) if weights else frame[name]
    return int(values.count()), values.quantile


def by_polars(columns, name, weights=None):
    import polars

    frame = polars.DataFrame(columns)
    values = frame[name].gather(np.repeat(np.arange(len(frame)), frame[weights])) if weights else frame[name]
    return values.count(), lambda share: values.quantile(share, interpolation="linear")


@pytest.mark.extras
@pytest.mark.parametrize("library", [by_pandas, by_polars])
def test_the_columns_give_the_reported_percentiles(library, folder):
    compared = set()
    for path, point in ((each, point) for each in (folder, *RELEASED) for point in load_run(each).points):
        requests, chunks = point.requests(), point.chunks()
        samples = {name: (requests, name) for name in ("ttft_ms", "tpot_ms", "e2e_ms", "first_answer_ms")}
        samples |= {"chunk_gap_ms": (chunks, "chunk_gap_ms"), "itl_ms": (chunks, "itl_ms", "tokens")}
        for name, column in samples.items():
            reported = getattr(point.metrics, name)
            if not reported.count:
                assert set(column[0].get(name, [])) <= {None}
                continue
            count, quantile = library(*column)
            assert count == reported.count
            # Polars rounds in another order than numpy, and so did the release that saved the other runs.
            rounding = 0 if library is by_pandas and path is folder else 1e-13
            for percent in (50, 75, 90, 95, 99):
                expected = getattr(reported, f"p{percent}")
                assert quantile(percent / 100) == pytest.approx(expected, rel=rounding, abs=0)
            compared.add(name)
    assert compared == set(samples)


@pytest.mark.extras
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_every_table_goes_straight_into_a_frame(library, folder):
    frame = __import__(library).DataFrame
    for run in (*map(load_run, (folder, *RELEASED)), Run()):
        assert frame(run.table()).shape == (len(run.points), len(run.table()))
        for point in run.points:
            assert len(frame(point.chunks())) == sum(frame(point.requests())["chunks"])


def test_requests_and_chunks_say_what_happened(tmp_path):
    run = new_run(tmp_path)
    first = recording(request(100, [110, (130, 4)]), request(105, [120], cause="stalled"))
    second = recording(request(900, [905], facts={"queue_ms": 2.0, "cached_tokens": -1}))
    add_point(run, [(first, None), (second, None)], status="partial")
    save_run(run)
    (point,) = load_run(tmp_path).points
    expected = {
        "repeat": [0, 0, 1],
        "request": [0, 1, 2],
        "status": ["ok", "failed", "ok"],
        "cause": [None, "stalled", None],
        "start_ms": [0, 5, 0],
        "ttft_ms": [10, None, 5],
        "tpot_ms": [5, None, None],
        "fact_queue_ms": [None, None, 2],
    }
    assert {name: point.requests()[name] for name in expected} == expected
    assert "fact_cached_tokens" not in point.requests()  # it cannot be true, so no figure uses it
    assert point.chunks() == {
        "repeat": [0, 0, 0, 1],
        "request": [0, 0, 1, 2],
        "chunk": [0, 1, 0, 0],
        "time_ms": [10, 30, 20, 5],
        "tokens": [1, 4, 1, 1],
        "chunk_gap_ms": [None, 20, None, None],
        "itl_ms": [None, 5, None, None],
    }


def test_the_table_is_the_csv_unrounded_and_typed(folder, tmp_path):
    run = load_run(folder)
    write_results(run, tmp_path / "results.csv")
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    table = run.table()
    assert list(table) == list(rows[0])
    for name, values in table.items():
        assert [value is None for value in values] == [row[name] == "" for row in rows], name
    assert table["ttft_p99_ms"] == [point.metrics.ttft_ms.p99 for point in run.points]
    assert table["rate"][0] == 1 / 3 == float(rows[0]["rate"])
    assert (table["x"], table["y"]) == ([1.0, 0.5, None, None], ["1", "auto", "true", None])
    assert json.loads(json.dumps(table, allow_nan=False)) == table


def test_a_lost_recording_is_an_error_and_not_fewer_rows(tmp_path):
    point = load_run(shutil.copytree(RELEASED[0], tmp_path / "run")).points[0]
    whole = point.requests()
    (tmp_path / "run/points" / point.id / "0/samples.npz").write_text("damaged")
    assert point.requests() == whole
    (tmp_path / "run/points" / point.id / "0/tokens.npz").unlink()
    with pytest.raises(UsageError, match=r"tokens\.npz.*--resume"):
        point.chunks()
    with pytest.raises(UsageError, match="load_run"):
        Point(id="made-by-hand").requests()


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_still_finds_its_recordings(clone, monkeypatch, tmp_path):
    monkeypatch.chdir(RELEASED[0])
    run = load_run(".")
    monkeypatch.chdir(tmp_path)
    point = run.points[0]
    assert clone(run) == run and clone(point) == point
    assert clone(run).points[0].chunks() == clone(point).chunks() == point.chunks()


def test_a_points_folder_stays_out_of_json_and_of_equality(tmp_path):
    run, moved = load_run(RELEASED[0]), load_run(shutil.copytree(RELEASED[0], tmp_path / "run"))
    assert run.points == moved.points
    assert msgspec.json.encode(run.points) == msgspec.json.encode(moved.points)
    assert msgspec.json.decode(msgspec.json.encode(run), type=Run) == run


def test_reprs_are_one_short_line(folder):
    run = load_run(folder)
    for each in (run, *run.points, *run.points[0].repeats):
        assert len(repr(each)) < 250 and "\n" not in repr(each)
    assert "2 partial, 1 ok, 1 crashed" in repr(run)
    assert "simulated" in repr(run.points[0]) and "tok/s" not in repr(run.points[3])


def test_a_notebook_shows_a_row_for_each_point_and_names_as_text(folder):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    run = load_run(folder)
    parser.feed(run._repr_html_())
    assert tags.count("tr") == 1 + len(run.points) and "img" not in tags
    assert sum(MARKUP in text for text in texts) >= 2
    assert any(text.startswith("Best throughput (simulated):") for text in texts)
    run.points *= 20
    assert "first 60 of 80" in run._repr_html_()
    assert "<table>" not in Run()._repr_html_()


@pytest.mark.slow
def test_profile_takes_numpy_and_returns_a_run_with_tables(tmp_path):
    run = profile(
        np.str_("m"),
        backend="simulated",
        concurrency=2 ** np.arange(2),
        prompt_tokens=np.array(4),
        completion_tokens=[np.int16(3)],
        top_p=np.float32(0.1),
        reuse_engine=np.True_,
        engine_option={"prefill_ms": np.int64(1)},
        vary={"step_ms": np.linspace(0.5, 0.5, 1)},
        out=tmp_path / "run",
        csv=tmp_path / "upstream.csv",
    )
    assert isinstance(run, Run) and isinstance(run.points[0], Point)
    assert (run.settings["top_p"], run.settings["engine_option"]) == (0.1, {"prefill_ms": 1})
    assert [run.table()[name] for name in ("batch", "step_ms", "status")] == [[1, 2], [0.5] * 2, ["ok"] * 2]
    assert run.points[1].requests()["output_tokens"] == [3] * 6


@pytest.mark.parametrize("value", [np.array([]), np.array([1.5]), np.array([np.nan]), np.ones((2, 2), int)])
def test_an_array_that_is_no_list_of_counts_is_refused_by_name(value):
    with pytest.raises(UsageError, match="--concurrency: expected"):
        profile("m", backend="simulated", concurrency=value)
