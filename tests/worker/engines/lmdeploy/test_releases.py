"""Published releases of lmdeploy, both engines, in real workers. The device is the CPU shim's."""

import contextlib
import gzip
import json
import shutil

import numpy as np
import pytest

from profile_generation.protocol.messages import LoadEngine
from profile_generation.protocol.plan import Conversation, Plan, Prompt, Turn
from profile_generation.protocol.recorder import CANCELLED, OK
from profile_generation.settings.settings import make_settings
from profile_generation.store.recording import load_recording
from profile_generation.supervise.worker_process import WorkerFailed, WorkerProcess
from tests.support.command import measure
from tests.support.lmdeploy_envs import (
    SMALL,
    SMALL_FLAGS,
    STEP_MS,
    USUAL_RELEASES,
    each_release,
    release,
    since,
)
from tests.support.tiny_model import HIDDEN, INNER, LAYERS, VOCAB, tiny_model

pytestmark = pytest.mark.extras

CONTEXT, BLOCKS = 1024, SMALL["num_gpu_blocks"]
KV_BYTES_PER_TOKEN = 2 * LAYERS * HIDDEN * 2
WEIGHTS_BYTES = 2 * (2 * VOCAB * HIDDEN + HIDDEN + LAYERS * (4 * HIDDEN + 3 * INNER + 2) * HIDDEN)


@contextlib.contextmanager
def worker(tmp_path, version, backend, *, model=None, env=None, trace_dir=None, **options):
    python, shim_env = release(version)
    options = {
        "max_batch_size": 4,
        "session_len": CONTEXT,
        **(SMALL if backend == "pytorch" else {}),
        **options,
    }
    options = {name: value for name, value in options.items() if value is not None}
    load = LoadEngine(backend, str(model or tiny_model()), options, trace_dir=trace_dir)
    settings = make_settings("sweep", {"python": python, "stall_timeout": 120})
    session = WorkerProcess(load, settings, tmp_path / "engine.log", shim_env | (env or {}))
    try:
        yield session
    finally:
        session.close()


def turn(number, tokens, prompt_tokens=32, text=None, **fields):
    return Turn(Prompt([10 + number] * prompt_tokens, text=text), tokens, **fields)


def run(session, *turns, **fields):
    result = session.run(Plan([Conversation([each]) for each in turns], len(turns), **fields))
    return sorted(result.requests, key=lambda record: record.conversation), result.series


def values(series, name):
    return [value for _, value in series.get(name, [])]


@pytest.mark.parametrize("backend", ["turbomind", "pytorch"])
@pytest.mark.parametrize("version", each_release(USUAL_RELEASES))
def test_a_release_streams_cancels_and_fails_by_name(tmp_path, version, backend):
    pytorch = backend == "pytorch"
    surplus = int(not pytorch and not since(version, "0.12.0"))
    with worker(tmp_path, version, backend, cache_max_entry_count=0.5) as session:
        ready = session.start()
        assert (ready.name, ready.version, ready.backend) == ("lmdeploy", version, backend)
        assert (ready.context_limit, ready.vocab_size, ready.warnings) == (CONTEXT, VOCAB, [])
        assert {0, 1} <= set(ready.special_ids)
        assert (ready.settings["cache_max_entry_count"], ready.settings["gpu_count"]) == (0.5, 1)
        assert ready.process["sessions"] == ("tasks" if pytorch or since(version, "0.7.0") else "threads")

        records, series = run(session, turn(0, 40, text="hello"), turn(1, 40), turn(2, 1), detokenize=True)
        assert [(r.outcome, r.tokens - surplus) for r in records] == [(OK, 40), (OK, 40), (OK, 1)]
        assert records[0].facts["tokenized_in_request"] and 0 < records[0].prompt_tokens <= len("hello")
        assert records[1].times_ns[-1] - records[1].start_ns >= 39 * STEP_MS * 1e6
        assert ("queue_ms" in records[1].facts) == since(version, "0.10.0")
        assert ("cached_tokens" in records[1].facts) == since(version, "0.14.0")
        assert bool(values(series, "running_requests")) == since(version, "0.10.0")
        shows_use = pytorch or since(version, "0.10.0")
        assert (0 < max(values(series, "kv_used_fraction"), default=0) < 0.2) == shows_use
        if pytorch:
            assert values(series, "kv_bytes_per_token")[0] == KV_BYTES_PER_TOKEN
            assert values(series, "kv_pool_bytes")[0] == BLOCKS * 64 * KV_BYTES_PER_TOKEN
            assert values(series, "weights_bytes")[0] == pytest.approx(WEIGHTS_BYTES, rel=0.001)

        # Left to run, the three would hold the batch for 900 steps, and the next four would wait for them.
        cancelled = [turn(n, 900, cancel_after_tokens=2 + n) for n in range(3)]
        records, _ = run(session, *cancelled, turn(3, 24))
        assert [r.outcome for r in records] == [CANCELLED] * 3 + [OK]
        began_ns = records[0].start_ns
        records, series = run(session, *(turn(n, 16, 4) for n in range(4)))
        assert [r.outcome for r in records] == [OK] * 4
        assert max(r.end_ns for r in records) - began_ns < 900 * STEP_MS * 1e6
        # Ended sessions gave their blocks back: there is one for each of these four, and one that is reserved.
        assert max(values(series, "kv_used_fraction")[1:-1], default=0) <= 6 / BLOCKS

        records, _ = run(session, turn(0, 1, CONTEXT + 50), turn(1, 30, CONTEXT - 4), turn(2, 4))
        assert [r.cause for r in records] == ["INPUT_LENGTH_ERROR", "short_output", ""]
        assert "--session-len" in records[0].error

        records, _ = run(session, turn(0, 8), stream=False)
        assert (records[0].outcome, records[0].tokens) == (OK, 8 + surplus)


@pytest.mark.parametrize("version", each_release())
def test_a_dead_loop_fails_its_requests_with_the_cause(tmp_path, version):
    with worker(tmp_path, version, "pytorch", env={"CPU_SHIM_FAIL_AT_STEP": "30"}) as session:
        session.start()
        records, _ = run(session, turn(0, 200), turn(1, 200))
    assert [r.cause for r in records] == ["out_of_memory"] * 2
    assert "engine loop has died: OutOfMemoryError: CUDA out of memory" in records[0].error


@pytest.mark.parametrize("version", each_release())
def test_a_trace_with_operators_arrives(tmp_path, version):
    # A user's own variables would otherwise send it elsewhere, or delay it past the end.
    env = {"LMDEPLOY_PROFILE_DELAY": "500", "LMDEPLOY_PROFILE_OUT_PREFIX": "/no/such/folder/"}
    with worker(tmp_path, version, "pytorch", trace_dir=str(tmp_path), env=env) as session:
        assert [code for code, _ in session.start().warnings] == ["profiler_variables"]
        run(session, turn(0, 4), traced=True)
    (path,) = tmp_path.glob("torch_trace_rank0.json*")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    assert "aten::linear" in {event.get("name") for event in json.loads(data)["traceEvents"]}


def test_a_failed_environment_check_is_named(tmp_path):
    env = {"LMDEPLOY_ENABLE_CHECK_ENV": "1", "CPU_SHIM_CHECK_FOR_CUDA": "1"}
    with worker(tmp_path, "0.10.1", "pytorch", env=env) as session, pytest.raises(WorkerFailed) as stopped:
        session.start()
    assert "SystemExit(1)" in str(stopped.value)
    assert "cuda is not available" in (tmp_path / "engine.log").read_text().lower()


@pytest.mark.parametrize(
    ("version", "backend", "as_draft"),
    [
        ("0.4.2", "turbomind", False),
        ("0.18.0", "pytorch", False),
        pytest.param("0.12.3", "pytorch", True, marks=pytest.mark.all_releases),
    ],
)
def test_a_models_own_code_does_not_run_unasked(tmp_path, version, backend, as_draft):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (model / "config.json").write_text(json.dumps(config))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    draft = {"speculative_algorithm": "eagle3", "speculative_draft_model": str(model)}
    with (
        worker(tmp_path, version, backend, env=env, **draft if as_draft else {"model": model}) as session,
        pytest.raises(WorkerFailed) as stopped,
    ):
        session.start()
    assert stopped.value.bad_input and "--trust-remote-code" in str(stopped.value)
    assert f"'{model}'" in str(stopped.value)
    assert not (tmp_path / "ran").exists()


def test_a_missing_model_ends_the_sweep_at_its_first_point(tmp_path):
    python, env = release("0.10.1")
    done = measure(tmp_path, "no/such-model", "--backend", "turbomind", "--python", python, env=env)
    assert done.status == 2
    assert "'no/such-model' was not found" in done.output and "Traceback" not in done.output


def test_token_latency_is_the_step_time_where_yields_hold_many_tokens(tmp_path):
    """0.10.1 delivers half of its tokens in lumps, for which upstream's script reports a median of 0."""
    python, env = release("0.10.1")
    env["CPU_SHIM_STEP_LOG"] = str(tmp_path / "steps")
    grid = ["-c", 2, "-pt", 32, "-ct", 49, "--rope-scaling-factor", 2, "--max-batch-size", 1, *SMALL_FLAGS]
    done = measure(tmp_path, tiny_model(), "--backend", "pytorch", "--python", python, *grid, env=env)
    assert done.status == 0, done.output
    (point,) = done.points
    metrics = point["metrics"]
    assert metrics["tokens_per_chunk"] > 1.5
    # A busy machine stretches the steps, so the truth is the device's own pace during each request.
    steps_ns = np.loadtxt(tmp_path / "steps") * 1e9
    recording = load_recording(done.folder / "points" / point["id"] / "0")
    windows_ns = zip(recording.chunk_ns[recording.first_chunk], recording.chunk_ns[recording.last_chunk])
    paces_ms = [np.diff(steps_ns[(a < steps_ns) & (steps_ns < b)]).mean() / 1e6 for a, b in windows_ns]
    assert metrics["tpot_ms"]["p50"] == pytest.approx(np.median(paces_ms), rel=0.1)
    assert float(done.rows[0]["50%(s)"]) > 0.5 * STEP_MS / 1e3
    assert {"flag_ignored", "engine_queued"} <= {warning["code"] for warning in point["warnings"]}
    assert point["memory"]["kv_pool_bytes"] == BLOCKS * 64 * KV_BYTES_PER_TOKEN
    assert float(done.rows[0]["queue_p99_ms"]) > 20 * STEP_MS


def test_one_sweep_compares_two_releases(tmp_path):
    (old, env), (new, _) = release("0.4.2"), release("0.18.0")
    grid = ["-c", 2, "-pt", 8, "-ct", 8, "-tr", 1, "--vary", f"python={old},{new}"]
    done = measure(tmp_path, tiny_model(), "--backend", "turbomind", *grid, env=env)
    assert done.status == 0, done.output
    assert [point["repeats"][0]["engine"]["version"] for point in done.points] == ["0.4.2", "0.18.0"]
    assert [point["metrics"]["output_tokens"] for point in done.points] == [18, 16]
