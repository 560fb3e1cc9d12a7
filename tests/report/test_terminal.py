"""What a run's last screen says."""

import re
from unittest import mock

import pytest

from profile_generation.cli.main import main
from profile_generation.protocol.names import WARNINGS
from profile_generation.report.ending import print_ending
from profile_generation.report.point_lines import print_point
from profile_generation.report.progress import PointProgress, Pulse
from profile_generation.store.schema.groups import Group
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Notice
from profile_generation.store.schema.traffic import Capacity, Objective, Slo
from tests.support import saved_runs
from tests.support.screen import on_screen


@pytest.fixture
def ending(capsys, monkeypatch):
    def ending(run, columns=80, verbose=False, **options):
        monkeypatch.setenv("COLUMNS", str(columns))
        print_ending(run, verbose, **options)
        shown = capsys.readouterr()
        assert shown.err == "" and max(map(len, shown.out.splitlines())) <= columns
        return shown.out

    return ending


@pytest.fixture
def run(tmp_path):
    return saved_runs.grid(tmp_path, loads=(1, 16), lengths=[(4096, 32)])


@pytest.fixture
def search(run):
    """One session passes, and sixteen miss."""
    for point in run.points:
        value_ms = point.metrics.ttft_ms.p99
        objective = Objective(metric="ttft_ms", statistic="p99", limit_ms=300, value_ms=value_ms)
        objective.met = value_ms <= 300
        point.slo, point.warnings = Slo(objectives=[objective], met=objective.met), []
    best, missed = (point.id for point in run.points)
    run.command = "capacity"
    run.capacity = Capacity(
        outcome="found",
        concurrency=1,
        point=best,
        missed_point=missed,
        binding=str(objective),
        disturbed_by=["host_busy"],
    )
    return run


def tables_in(text):
    return sum(line.startswith("─") for line in text.splitlines())


def test_one_table_then_the_answer_and_why(run, ending):
    narrow, wide = ending(run), ending(run, 120)
    assert tables_in(narrow) == tables_in(wide) == 1 < tables_in(ending(run, verbose=True))
    assert "total" in wide and "total" not in narrow and "status" not in wide
    words = " ".join(narrow.split())
    assert words.index("─") < words.index("Best throughput (simulated):") < words.index("behind the prefill")


def test_a_quick_first_token_needs_no_explanation(tmp_path, ending):
    assert "The slowest" not in ending(saved_runs.grid(tmp_path, loads=(1, 2), lengths=[(16, 32)]))


@pytest.mark.parametrize("verbose", [False, True])
def test_each_warning_and_failure_is_said_once(run, ending, verbose):
    for load in (2, 3):
        error = f"the worker {load}00 died. Lower the load."
        saved_runs.add_point(run, [(None, None)], status="crashed", error=error, concurrency=load)
    for index, point in enumerate(run.points[:2]):
        point.warnings = [Notice("gpu_shared", f"pid {index} is there. Stop it."), Notice("proxy", "Told.")]
    words = " ".join(ending(run, verbose=verbose, announced={"Told."}).split())
    assert "warning (gpu_shared) at c1 4096→32 and 1 more: pid 0 is there. Stop it." in words
    assert "c2 128→128 and 1 more: crashed: the worker 200 died. Lower the load." in words
    assert (words.count("Stop it"), words.count("died"), words.count("Told")) == (1, 1, 0)
    assert "another program" not in words


def test_a_search_shortens_its_warnings_only_to_stay_within_thirty_lines(search, ending):
    codes = ["engine_queued", "kv_cache_full", "preempted", "client_bound", "gpu_throttled"]
    whole = []
    for code in codes:
        search.points[1].warnings.append(Notice(code, f"Of {code}. " + "Many words. " * 18))
        text = ending(search)
        assert len(text.splitlines()) <= 22 and "Capacity (simulated): concurrency 1" in text
        whole.append(f"Of {code}." in text)
    assert whole[0] and not whole[-1]
    words = " ".join(text.split())
    assert all(f"{code}: {WARNINGS[code].meaning}; " in words for code in codes) and "enlarge it" in words
    assert ending(search, verbose=True).count("warning (") == len(codes)


def test_all_the_tables_of_a_search_leave_its_doubts_to_the_answer(search, ending):
    assert ending(search, verbose=True).count("held up the deciding probes") == 1


def test_a_probe_that_missed_anyway_is_not_called_too_short(search, ending):
    short = Notice("steady_window_short", "Too short.")
    search.points[1].warnings = [short]
    assert "Too short." not in ending(search)
    search.points[0].warnings = [short]
    assert "Too short." in ending(search)


def test_a_run_without_figures_has_no_table_and_one_remedy(tmp_path, ending):
    run = saved_runs.new_run(tmp_path)
    saved_runs.add_point(run, [(None, None)], status="failed", error="boom")
    run.points[0].warnings = [Notice("warmup_failed", "the figures may include a cold start")]
    saved_runs.add_point(run, [(None, None)], status="interrupted", error="stopped. Go on with --resume.")
    saved_runs.add_point(run, [(None, None)], status="pending")
    text = ending(run)
    assert tables_in(text) == 0 and "failed: boom" in text and "cold start" not in text
    assert "and 1 more: interrupted" in text and text.count("--resume") == 1


def test_the_rows_of_groups_say_what_they_are(run, ending):
    point = run.points[0]
    point.groups, point._inputs = (
        [Group(name="17-32", metrics=point.metrics)],
        Inputs(group_by="prompt_tokens"),
    )
    assert "groups by prompt_tokens" in ending(run)


@pytest.mark.parametrize("command", ["throughput", "capacity"])
def test_a_points_line_never_cuts_a_figure(search, capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    search.command = command
    for point in search.points:
        for length in range(1, 70):
            point.varied = {"x": "y" * length}
            print_point(search, point, point.repeats[0], None, False, set())
            (line,) = capsys.readouterr().out.splitlines()
            assert len(line) <= 80 and re.search(r"\d (ms|tok/s) \(simulated\)$", line), line


@pytest.mark.parametrize("pulse", [Pulse(8, 51.6, 9.99, 750, 0), Pulse(256, 12_100, 39.9, 12_345, 1_203)])
def test_the_live_line_has_its_failures_at_80_columns(monkeypatch, pulse):
    monkeypatch.setenv("COLUMNS", "80")
    progress = PointProgress("[4/4] c8 2048→32", lambda _: None, lambda: False)
    progress.phase("measuring", 100)
    progress.advance(45, pulse)
    assert len(progress.line()) < 80 and progress.line().endswith(f" {pulse.failed:,} failed")


def test_an_earlier_runs_csv_is_not_named_as_this_ones(tmp_path, capsys, monkeypatch):
    (csv := tmp_path / "earlier.csv").write_text("earlier")
    monkeypatch.setattr("profile_generation.launch.run_serially", mock.Mock(side_effect=KeyboardInterrupt))
    assert main(["m", "--backend", "simulated", "--out", str(tmp_path / "run"), "--csv", str(csv)]) == 130
    shown = capsys.readouterr().out
    assert csv.read_text() == "earlier" and "Saved in" in shown and "CSV:" not in shown


@pytest.mark.slow
def test_a_search_of_five_probes_fits_in_thirty_lines(tmp_path):
    engine = "--backend tests.support.traffic_engines:Knee --engine-option limit=9 --engine-option step_ms=5"
    flags = f"capacity m {engine} -pt 4 -ct 3 -n 60 --max-concurrency 12 --slo ttft.p99<=15ms itl.p50<=15ms"
    seen = on_screen(tmp_path, *flags.split(), "--gpu-hour-price", 2, "--out", "run")
    # A busy machine may make the search take more probes, each with its line.
    probes = len(list(tmp_path.glob("run/points/*")))
    assert all(line.startswith("c") for line in seen.lines[:probes]) and seen.lines[probes] == ""
    assert len(seen.lines) - probes <= 25 and max(map(len, seen.lines + seen.live)) <= 80, seen.text
    assert tables_in(seen.text) == 1 and seen.lines[-1].startswith("Saved in run")
    assert "\nCapacity: " in seen.text
