"""Whole commands on the published vLLM and SGLang, whose steps the shims stand in for."""

import json

import pytest
import yaml

from profile_generation.store.recording import load_recording
from tests.support import lmdeploy_envs
from tests.support.command import ROOT, cli
from tests.support.nvml import Driver
from tests.support.shimmed import ENGINES, SGLANG_OPTIONS, Shimmed, python_of
from tests.support.tiny_model import tiny_model
from tests.support.traffic import sharegpt

pytestmark = [pytest.mark.extras, pytest.mark.timeout(3000)]

SMALL = ["--session-len", 512, "-tr", 2]


def codes(point):
    return {warning["code"] for warning in point["warnings"]}


@pytest.mark.parametrize("engine", ["vllm", pytest.param("sglang", marks=pytest.mark.all_releases)])
def test_a_grid_has_the_engines_own_figures(engine, tmp_path):
    with Shimmed(engine, tmp_path, STEP_MS=30) as shimmed:
        flags = [
            *shimmed.in_process(2048),
            *SMALL,
            "--max-batch-size",
            4,
            "--shared-prefix",
            64,
            "--reuse-engine",
        ]
        grid = ["-c", 1, 6, "-pt", 96, "-ct", 16]
        done = shimmed.measure(tmp_path, tiny_model(), *flags, *grid, timeout=2000)
        assert not shimmed.processes()
    assert [point["status"] for point in done.points] == ["ok", "ok"], done.output
    for point in done.points:
        recording = load_recording(done.folder / "points" / point["id"] / "0")
        steps = shimmed.steps(recording.start_ns / 1e9, recording.chunk_ns.max() / 1e9)
        facts, metrics, memory = point["engine_facts"], point["metrics"], point["memory"]
        assert metrics["output_tokens"] == 16 * 2 * point["concurrency"]
        assert (
            facts["cached_tokens"]
            == metrics["input_tokens"] - sum(step["prefill_tokens"] for step in steps)
            > 0
        )
        assert (facts["preemptions"], facts["queue_ms"]["count"]) == (0, metrics["requests_ok"])
        assert memory["kv_capacity_tokens"] == 2048
        # SGLang turns its graphs off for the shim's attention, and the saved settings say so.
        assert point["repeats"][0]["engine"]["settings"]["eager_mode"] == (engine == "sglang")
        names = ("weights_bytes", "kv_pool_bytes", "kv_used_peak_bytes", "kv_capacity_tokens")
        assert {point["sources"][f"memory.{name}"] for name in names} == {"engine"}
    assert ["engine_queued" in codes(point) for point in done.points] == [False, True]


@pytest.mark.all_releases
@pytest.mark.parametrize("engine", ENGINES)
def test_throughput_and_capacity(engine, tmp_path):
    with Shimmed(engine, tmp_path) as shimmed:
        engine_flags = [*shimmed.in_process(), "--max-batch-size", 4]
        words = ["throughput", sharegpt(tmp_path), tiny_model(), *engine_flags, "-c", 4, "-n", 6]
        done = shimmed.measure(tmp_path, *words, timeout=1000)
        assert (done.status, done.points[0]["metrics"]["requests_ok"]) == (0, 6), done.output

        # Sessions are staggered over a request's 3 s. A fifth waits about 1.3 s for the batch, and a sixth 2.2 s.
        shimmed.set_cost(STEP_MS=100)
        (folder := tmp_path / "capacity").mkdir()
        search = ["--slo", "ttft.max<=1800ms", "-pt", 16, "-ct", 30, "-tr", 1, "--max-concurrency", 8]
        done = shimmed.measure(folder, "capacity", tiny_model(), *engine_flags, *search, timeout=1500)
        assert done.status == 0, done.output
        assert done.run["capacity"]["concurrency"] in (4, 5)  # A busy machine may fail the fifth.


@pytest.mark.all_releases
@pytest.mark.parametrize(
    ("engine", "option"), [("vllm", "max_num_batched_tokens"), ("sglang", "chunked_prefill_size")]
)
def test_variants_run_at_once_each_with_its_own_option(engine, option, tmp_path):
    driver = Driver.create(tmp_path, 2)
    with Shimmed(engine, tmp_path) as shimmed:
        # Without --device cpu the points are given GPUs. SGLang finds by itself that it must use the CPU.
        flags = shimmed.in_process(device="null")
        flags += ["--vary", f"{option}=64,128", "--parallel", 2, *SMALL, "-c", 1, "-pt", 256, "-ct", 4]
        done = shimmed.measure(tmp_path, tiny_model(), *flags, env=driver.env, timeout=2000)
    assert done.status == 0, done.output
    assert [point["repeats"][0]["engine"]["settings"][option] for point in done.points] == [64, 128]
    assert sorted(row["assigned_gpus"] for row in done.rows) == ["0", "1"]
    assert {step["prefill_tokens"] for step in shimmed.steps()} == {0, 64, 128}


@pytest.mark.all_releases
def test_the_shipped_comparison_of_three_engines_is_fair(tmp_path):
    config = yaml.safe_load((ROOT / "configs/three-engines.yaml").read_text())
    lmdeploy_python, lmdeploy_variables = lmdeploy_envs.release("0.18.0")
    pythons = {"lmdeploy": lmdeploy_python, **{name: python_of(name) for name in ENGINES}}
    for name, python in pythons.items():
        (tmp_path / f"{name}-env").symlink_to(python.parent.parent)
    config["variants"]["lmdeploy"]["engine-option"]["max_prefill_token_num"] = 256  # Its warm-up really runs.
    config["variants"]["sglang"]["engine-option"] |= SGLANG_OPTIONS
    (tmp_path / "three.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    small = ["-c", 2, "-pt", 32, "-ct", 8, "--repeat", 1]
    with Shimmed("vllm", tmp_path) as shimmed:
        options = {"env": lmdeploy_variables, "timeout": 2500}
        done = shimmed.measure(tmp_path, tiny_model(), "--config", "three.yaml", *small, **options)
        assert done.status == 0, done.output
        assert [point["repeats"][0]["engine"]["name"] for point in done.points] == [
            "lmdeploy",
            "vLLM",
            "SGLang",
        ]
        assert [point["memory"]["kv_capacity_tokens"] for point in done.points] == [131072] * 3
        assert all(
            name in (done.folder / "report.html").read_text() for name in ("lmdeploy", "vLLM", "SGLang")
        )
    for baseline in ("lmdeploy", "vllm"):
        cli(tmp_path, "compare", "run", "--by", "variant", "--baseline", baseline, "--json", "by.json")
        found = json.loads((tmp_path / "by.json").read_text())
        assert {point["varied"]["variant"] for point in found["points"]} == pythons.keys() - {baseline}
        assert [each for each in found["unfair"] if each["what"] != "disturbances"] == []
        differing = {(each["what"], n) for each in found["other_differences"] for n in each["points"]}
        assert {("prefill tokens a step", n) for n in (0, 1)} <= differing
        alike = "--session-len --cache-block-seq-len --dtype --tp --cache-max-entry-count"
        assert not {what for what, _ in differing} & set(alike.split())
