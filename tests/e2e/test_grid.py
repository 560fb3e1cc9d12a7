import csv
import os
import re

import numpy as np
import pytest

import profile_generation
from tests.support.command import cli, environment, measure
from tests.support.engines import ASYNC_FAULTY, FAULTY, faulty, grid, notes
from tests.support.screen import on_screen

UPSTREAM_HEADER = (
    "batch,prompt_tokens,completion_tokens,throughput(total tok/s),throughput(out tok/s),mem(GB),"
    "FTL(ave)(s),FTL(min)(s),FTL(max)(s),50%(s),75%(s),95%(s),99%(s)"
)
FIGURES = UPSTREAM_HEADER.split(",")[3:]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    done = measure(folder, *faulty(step_ms=2), *grid((1, 3), (4, 3000), rounds=2, warmup=1))
    assert done.status == 0, done.output
    return done


@pytest.mark.slow
def test_rows_follow_upstreams_order_and_header(swept):
    copy = (swept.folder.parent / "profile_generation.csv").read_text()
    assert copy.startswith(UPSTREAM_HEADER + ",status,")
    assert copy == (swept.folder / "results.csv").read_text()
    assert [(row["batch"], row["prompt_tokens"]) for row in swept.rows] == [
        ("1", "4"),
        ("1", "3000"),
        ("3", "4"),
        ("3", "3000"),
    ]


@pytest.mark.slow
def test_the_csv_follows_from_the_recording(swept):
    row, point = swept.rows[-1], swept.points[-1]
    with np.load(swept.folder / "points" / point["id"] / "0" / "tokens.npz") as saved:
        times, starts = saved["chunk_ns"].reshape(6, 8), saved["request_start_ns"]
    window_s = (times.max() - starts.min()) / 1e9
    assert float(row["FTL(ave)(s)"]) == pytest.approx((times[:, 0] - starts).mean() / 1e9, abs=1e-6)
    assert float(row["95%(s)"]) == pytest.approx(np.percentile(np.diff(times), 95) / 1e9, abs=1e-6)
    assert float(row["throughput(total tok/s)"]) == pytest.approx(6 * 3008 / window_s, abs=0.01)
    assert point["metrics"]["itl_ms"]["count"] == 6 * 7  # no warm-up, and no gap between rounds
    assert point["metrics"]["itl_ms"]["min"] >= 2


@pytest.mark.slow
def test_each_point_has_a_fresh_worker_sized_for_the_largest(swept):
    loads = notes(swept.folder.parent, "loads")
    assert len({load["pid"] for load in loads}) == 4 == len(notes(swept.folder.parent, "closes"))
    assert {(load["options"]["max_batch_size"], load["options"]["session_len"]) for load in loads} == {
        (3, 3074)
    }
    assert "tp" not in loads[0]["options"]


def test_no_two_requests_share_a_first_token(swept):
    prompts = notes(swept.folder.parent, "prompts")
    assert len({prompt[0] for prompt in prompts}) == len(prompts) == (1 + 3) * 2 * 3


def test_the_terminal_has_upstreams_fields_and_no_engine_noise(swept):
    for field in (
        "total time",
        "first_token latency(min, max, ave)",
        "total_token latency",
        "throughput(total)",
    ):
        assert swept.stdout.count(field) == 4
    assert swept.stdout.count("mem(GB) is empty") == 1
    assert "engine noise" not in swept.output and "\r" not in swept.output and "\x1b" not in swept.output
    assert (
        "engine noise" in (swept.folder / "points" / swept.points[0]["id"] / "0" / "engine.log").read_text()
    )


@pytest.mark.slow
def test_the_saved_config_reproduces_the_prompts(swept, tmp_path):
    assert measure(tmp_path, "--config", swept.folder / "config.yaml").status == 0
    assert sorted(notes(tmp_path, "prompts")) == sorted(notes(swept.folder.parent, "prompts"))


@pytest.mark.slow
def test_a_terminal_gets_a_live_line_and_log_level_brings_the_noise(tmp_path):
    seen = on_screen(tmp_path, *faulty(step_ms=50), *grid(completion=16), "--log-level", "info")
    assert seen.status == 0 and "engine noise" in seen.text
    assert any(re.search(r"2 in flight, TTFT [\d,.]+ ms, ITL [\d,.]+ ms, [\d.]+ tok/s", x) for x in seen.live)
    assert "in flight" not in seen.text and "total time" not in seen.text
    assert sum(line.startswith("c2 4→16: ") for line in seen.lines) == 1
    assert max(map(len, seen.lines + seen.live)) <= 80
    assert len(list((tmp_path / "runs").iterdir())) == 1


@pytest.mark.slow
def test_an_async_engine_lives_on_one_loop(tmp_path):
    done = measure(tmp_path, *faulty(ASYNC_FAULTY), *grid(warmup=1))
    engine = done.points[0]["repeats"][0]["engine"]
    assert done.status == 0
    assert (engine["version"], engine["settings"]["same_loop"], engine["process"]["sessions"]) == (
        "2",
        True,
        "tasks",
    )


@pytest.mark.slow
def test_an_entry_point_names_an_engine(tmp_path):
    info = tmp_path / "site" / "mine-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[profile_generation.engines]\nmine = {FAULTY}\n")
    path = os.pathsep.join([str(info.parent), environment()["PYTHONPATH"]])
    done = measure(tmp_path, *faulty("mine"), *grid(), env={"PYTHONPATH": path})
    assert (done.status, done.rows[0]["backend"]) == (0, "mine")


@pytest.mark.slow
@pytest.mark.parametrize("backend", [FAULTY, ASYNC_FAULTY])
def test_an_exception_is_reported_as_itself(tmp_path, backend):
    done = measure(tmp_path, *faulty(backend, fault="raise", prompt=4), *grid(prompts=(4, 5)))
    failed = done.points[0]
    assert (done.status, [row["status"] for row in done.rows]) == (1, ["failed", "ok"])
    assert "ValueError: boom in the engine" in failed["error"] and "Traceback" not in done.output
    assert "Traceback" in (done.folder / "points" / failed["id"] / "0" / "engine.log").read_text()
    assert failed["metrics"]["output_tok_per_s"] is None and failed["metrics"]["ttft_ms"]["mean"] is None
    assert [done.rows[0][name] for name in FIGURES] == [""] * 10


@pytest.mark.slow
def test_some_failures_make_a_partial_point_with_counts_everywhere(tmp_path):
    done = measure(tmp_path, *faulty(fault="raise", ids=[3, 7]), *grid((5,), rounds=2))
    row = done.rows[0]
    assert (done.status, row["status"], row["requests_ok"], row["failures"]) == (
        1,
        "partial",
        "8",
        "2 ValueError",
    )
    assert row["99%(s)"] == "" and done.points[0]["metrics"]["output_tokens"] == 64
    assert "8 succeeded, 2 failed" in done.stdout and "8/10" in done.stdout


@pytest.mark.slow
def test_short_output_is_accepted_on_request_and_flagged(tmp_path):
    done = measure(tmp_path, *faulty(fault="short"), *grid(), "--allow-short-output")
    row = done.rows[0]
    assert (done.status, row["completion_tokens"], row["mean_output_tokens"]) == (0, "8", "5.0")
    assert "short_output" in row["warnings"]


@pytest.mark.slow
def test_a_known_context_limit_is_checked_before_the_point_runs(tmp_path):
    done = measure(tmp_path, "m", "--backend", "simulated", "--session-len", 16, *grid(prompts=(9, 8)))
    assert [row["status"] for row in done.rows] == ["failed", "ok"]
    assert "context of 16" in done.points[0]["error"] and done.points[0]["metrics"]["requests_failed"] is None
    assert "SIMULATED" in done.stdout and done.rows[1]["simulated"] == "true"


@pytest.mark.slow
def test_names_stay_text_in_the_csv_and_in_folder_names(tmp_path):
    name = '=cmd|"a",b/../[bold]c'
    done = cli(tmp_path, name, "--backend", "simulated", *grid(completion=1))
    (row,) = csv.DictReader((tmp_path / "profile_generation.csv").read_text().splitlines())
    assert (done.status, row["model"], row["50%(s)"]) == (0, "'" + name, "")
    assert float(row["FTL(min)(s)"]) > 0
    assert [path.name.endswith("-bold-c") for path in (tmp_path / "runs").iterdir()] == [True]


@pytest.mark.slow
def test_axes_and_repeats_are_interleaved_and_stay_one_row(tmp_path):
    done = measure(tmp_path, *faulty(), *grid(), "--vary", "tp=1,2", "--vary", "flavour=a", "--repeat", 2)
    assert [load["options"]["tp"] for load in notes(tmp_path, "loads")] == [1, 2, 2, 1]
    assert [(row["tp"], row["flavour"], row["requests_ok"]) for row in done.rows] == [
        ("1", "a", "4"),
        ("2", "a", "4"),
    ]
    assert [repeat["metrics"]["requests_ok"] for repeat in done.points[0]["repeats"]] == [2, 2]


@pytest.mark.slow
def test_a_reused_engine_is_restarted_after_a_crash(tmp_path):
    done = measure(
        tmp_path, *faulty(fault="segfault", prompt=5), *grid(prompts=(3, 4, 5, 6, 7)), "--reuse-engine"
    )
    assert [row["status"] for row in done.rows] == ["ok", "ok", "crashed", "ok", "ok"]
    assert [row["reused_engine"] for row in done.rows] == ["false", "true", "true", "false", "true"]
    assert len(notes(tmp_path, "loads")) == 2


@pytest.mark.slow
def test_the_python_api(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = profile_generation.profile(
        "m", backend="simulated", concurrency=[1, 2], prompt_tokens=4, completion_tokens=3
    )
    assert [point.metrics.output_tokens for point in run.points] == [9, 18]
    assert profile_generation.load_run(run.path).points == run.points
    with pytest.raises(profile_generation.UsageError, match="Did you mean 'concurrency'"):
        profile_generation.profile("m", concurency=1)
