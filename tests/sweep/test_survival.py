import errno
import json
import signal
import subprocess

import pytest

import profile_generation
from profile_generation.backends.backend import Advice
from profile_generation.supervise import point_runner
from profile_generation.supervise.failures import explain_death
from profile_generation.sweep import outputs
from tests.support.chaos import kill_and_resume
from tests.support.command import Finished, cli, measure
from tests.support.engines import ASYNC_FAULTY, faulty, grid, notes
from tests.support.nvml import GPU_ENGINE, Driver
from tests.support.processes import Background, wait_until

pytestmark = pytest.mark.slow


def saved(folder):
    return Finished(0, "", "", folder / "run")


def log_of(done, index):
    return (done.folder / "points" / done.points[index]["id"] / "0" / "engine.log").read_text()


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("segfault", "crashed", "SIGSEGV"),
        ("sigkill", "crashed", "SIGKILL"),
        ("os_exit", "crashed", "status 7"),
        ("bad_bytes", "failed", "no file caf"),
        ("exit", "failed", "SystemExit"),
        ("memory_error", "out_of_memory", "lower concurrency"),
        ("cuda_oom", "out_of_memory", "Tried to allocate"),
        ("native_oom", "out_of_memory", "[TM][ERROR]"),
    ],
)
def test_one_bad_point_costs_only_its_row(tmp_path, fault, status, reason):
    done = measure(tmp_path, *faulty(fault=fault, prompt=4), *grid(prompts=(4, 5), warmup=1))
    assert (done.status, [row["status"] for row in done.rows]) == (1, [status, "ok"])
    assert reason in done.points[0]["error"] and reason in done.stdout


def test_the_hosts_killer_is_named_where_the_kernel_counted_it():
    assert explain_death("worker", -signal.SIGKILL, True, [], Advice()).status == "out_of_memory"
    assert explain_death("worker", -signal.SIGSEGV, True, [], Advice()).status == "crashed"


@pytest.mark.parametrize(
    ("fault", "frame"), [("hold_lock", "_hold_the_lock"), ("no_progress", "stream_infer")]
)
def test_a_stalled_point_times_out_with_its_stacks(tmp_path, fault, frame):
    done = measure(tmp_path, *faulty(fault=fault, step_ms=5), *grid(), "--stall-timeout", 0.5)
    assert (done.status, done.rows[0]["status"]) == (1, "timed_out")
    assert "--stall-timeout" in done.points[0]["error"] and frame in log_of(done, 0)


def test_a_silent_async_request_fails_alone(tmp_path):
    done = measure(
        tmp_path, *faulty(ASYNC_FAULTY, fault="silent", ids=[1]), *grid((3,)), "--stall-timeout", 2
    )
    assert [done.rows[0][name] for name in ("status", "requests_ok", "failures")] == [
        "partial",
        "2",
        "1 stalled",
    ]


def test_steady_progress_outlasts_the_stall_timeout(tmp_path):
    assert measure(tmp_path, *faulty(step_ms=50), *grid(completion=90), "--stall-timeout", 1.5).status == 0


def test_a_hang_while_loading_times_out(tmp_path):
    done = measure(tmp_path, *faulty(fault="hang", when="load"), *grid(), "--load-timeout", 3)
    assert done.rows[0]["status"] == "timed_out" and "--load-timeout" in done.points[0]["error"]
    assert "in strike" in log_of(done, 0)


def test_the_sweep_stops_when_a_load_failure_repeats(tmp_path):
    done = measure(tmp_path, *faulty(fault="raise", when="load"), *grid(prompts=(1, 2, 3, 4)))
    assert (done.status, [row["status"] for row in done.rows]) == (
        1,
        ["failed", "failed", "pending", "pending"],
    )
    assert len(notes(tmp_path, "loads")) == 2 and "boom" in done.points[3]["error"]


def test_a_crash_at_shutdown_leaves_the_measurement(tmp_path):
    assert measure(tmp_path, *faulty(fault="segfault", when="close"), *grid()).status == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_keeps_finished_points_and_leaves_no_process(tmp_path, number):
    command = [*faulty(fault="hold_lock", prompt=4, children=True), *grid(prompts=(3, 4, 5))]
    with Background(
        tmp_path, *command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as sweep:
        wait_until(lambda: len(notes(tmp_path, "children")) == 2 and len(notes(tmp_path, "prompts")) > 2)
        assert set(notes(tmp_path, "children")[1]) <= {process.pid for process in sweep.family()}
        sweep.process.send_signal(number)
        status = sweep.process.wait(120)
        wait_until(lambda: not sweep.family())
    cut = "pending" if number == signal.SIGKILL else "interrupted"
    assert status == (-number if number == signal.SIGKILL else 130)
    assert [row["status"] for row in saved(tmp_path).rows] == ["ok", cut, "pending"]


def test_a_closed_stdout_does_not_end_the_sweep(tmp_path):
    with Background(
        tmp_path, *faulty(), *grid(prompts=(3, 4)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as sweep:
        sweep.process.stdout.close()
        sweep.process.stdout = None
        assert sweep.process.wait(120) == 0


def test_a_dead_monitor_costs_only_the_memory_figures_and_a_second_run_is_locked_out(tmp_path):
    command = [*faulty(step_ms=5, fault="wait", prompt=3), *grid(prompts=(3, 4))]
    with Background(tmp_path, *command) as sweep:
        wait_until(lambda: notes(tmp_path, "faults"))
        second = measure(tmp_path, *command, "--resume")
        sweep.monitors()[0].kill()
        (tmp_path / "go").touch()
        assert sweep.process.wait(120) == 0
    assert second.status == 2 and "another run is writing" in second.stderr
    first, later = saved(tmp_path).points
    assert first["memory"]["host_peak_bytes"] is None and later["memory"]["host_peak_bytes"] > 0
    assert "monitor_died" in [warning["code"] for warning in first["warnings"]]

    assert cli(tmp_path, "--resume", "--out", "run", "--redo", "monitor_died").status == 0
    assert saved(tmp_path).points[0]["memory"]["host_peak_bytes"] > 0 and saved(tmp_path).points[1] == later


def test_resume_runs_only_what_is_not_ok_and_refuses_other_settings(tmp_path):
    engine = faulty(fault="segfault", prompt=4, unless="mended")
    before = measure(tmp_path, *engine, *grid(prompts=(3, 4, 5))).points
    refused = measure(tmp_path, *engine, *grid(prompts=(3, 4, 5), rounds=2), "--resume")
    assert refused.status == 2 and "--test-round was 1, now 2" in refused.stderr
    assert "already holds a run" in measure(tmp_path, *engine, *grid()).stderr
    assert saved(tmp_path).points == before

    (tmp_path / "mended").touch()
    done = measure(tmp_path, *engine, *grid(prompts=(3, 4, 5)), "--resume", "--stall-timeout", 99)
    assert (done.status, len(notes(tmp_path, "loads"))) == (0, 4)
    assert (done.points[0], done.points[2]) == (before[0], before[2])


def test_a_failed_redo_keeps_the_good_measurement_and_a_lost_recording_is_measured_again(tmp_path):
    (before,) = measure(tmp_path, *faulty(fault="short"), *grid(), "--allow-short-output").points
    file = tmp_path / "run/points" / before["id"] / "0/tokens.npz"
    (tmp_path / "broken").touch()
    done = measure(tmp_path, "--resume", "--redo", "short_output", "mistyped")
    assert done.points == [before] and file.exists()
    assert "keeps its earlier" in done.stderr and "mistyped: no point has that warning" in done.stderr

    (tmp_path / "broken").unlink()
    file.unlink()
    assert measure(tmp_path, "--resume").status == 0 and file.exists()


def test_resuming_on_another_kind_of_gpu_warns(tmp_path):
    driver = Driver.create(tmp_path, 2)
    driver.set(1, name="Another")
    first = measure(tmp_path, "m", "--backend", GPU_ENGINE, *grid((1, 2)), "--gpus", 0, env=driver.env)
    (first.folder / "points" / first.points[1]["id"] / "0/tokens.npz").unlink()
    done = measure(tmp_path, "--resume", "--gpus", 1, env=driver.env)
    assert ["gpu_changed" in row["warnings"] for row in done.rows] == [False, True]


def test_a_blocked_memory_call_and_a_reply_in_one_piece_cost_only_their_figures(tmp_path):
    done = measure(tmp_path, "m", "--backend", "tests.support.engines:Eager", *grid())
    assert (done.status, done.rows[0]["50%(s)"]) == (0, "") and float(done.rows[0]["e2e_p50_ms"]) > 0


def test_a_users_own_files_in_out_are_not_overwritten(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text("# mine")
    assert measure(tmp_path, *faulty(), *grid()).status == 2
    assert (tmp_path / "run/config.yaml").read_text() == "# mine"


def _full_on_call(monkeypatch, module, name, calls):
    real, count = getattr(module, name), iter(range(1000))

    def write(*arguments):
        if next(count) in calls:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(module, name, write)


def _profile(folder):
    return profile_generation.profile(
        "m",
        backend="simulated",
        concurrency=[1, 2, 3],
        prompt_tokens=1,
        completion_tokens=2,
        out=folder,
        csv=folder / "x.csv",
    )


def test_a_full_disk_fails_its_point_and_the_sweep_goes_on(tmp_path, monkeypatch):
    _full_on_call(monkeypatch, point_runner, "save_recording", {1})
    _full_on_call(monkeypatch, outputs, "save_run", {3})
    run = _profile(tmp_path)
    assert [point.status for point in run.points] == ["ok", "failed", "ok"]
    assert "No space left" in run.points[1].error


def test_a_disk_that_stays_full_ends_the_sweep_with_the_earlier_points_whole(tmp_path, monkeypatch):
    _full_on_call(monkeypatch, outputs, "save_run", range(3, 1000))
    with pytest.raises(outputs.CannotSave, match="No space left"):
        _profile(tmp_path)
    assert [p["status"] for p in json.loads((tmp_path / "run.json").read_text())["points"]] == [
        "ok",
        "pending",
        "pending",
    ]


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.all_releases) for n in (1, 2))])
def test_kills_at_random_moments_lose_nothing(tmp_path, batch):
    landed, wanted = [], 10 if batch else 5
    for seed in range(batch * 100, batch * 100 + 40):
        (tmp_path / str(seed)).mkdir()
        landed += kill_and_resume(tmp_path / str(seed), seed, kills=4)
        if len(landed) >= wanted:
            break
    assert len(landed) >= wanted
