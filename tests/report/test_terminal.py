"""What a run's last screen says."""

import pytest

from profile_generation.report.ending import print_ending
from profile_generation.store.schema.run import Notice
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
