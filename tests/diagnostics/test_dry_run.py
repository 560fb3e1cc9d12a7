"""`--dry-run` as a user runs it, and its figures against what the engines really allocate."""

import json
import re
import subprocess
import sys

import pytest

from profile_generation.backends.memory import Room
from profile_generation.backends.table import BACKENDS
from profile_generation.checkpoint.footprint import footprint
from profile_generation.cli.main import main
from tests.support.checkpoints import GATED_DELTA, LLAMA_3_8B, write_model
from tests.support.command import ROOT, cli, measure
from tests.support.lmdeploy_envs import release
from tests.support.nvml import Driver
from tests.support.tiny_model import tiny_model

DEMO = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB = 2**30
ONE_REQUEST = ("-c", 1, "-pt", 4, "-ct", 2, "-tr", 1, "-w", 0)


@pytest.fixture
def dry_run(tmp_path, capsys, monkeypatch):
    """Takes changes to Llama 3 8B's config, or a model, and returns the output with single spaces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(model, flags, command=()):
        if isinstance(model, dict):
            model = write_model(tmp_path / f"model-{len(list(tmp_path.iterdir()))}", LLAMA_3_8B | model)
        before = sorted(tmp_path.iterdir())
        status = main([*command, model, "--dry-run", *flags.split()])
        output = " ".join("".join(capsys.readouterr()).split())
        assert status == 0, output
        assert sorted(tmp_path.iterdir()) == before
        return output

    return run


def test_which_points_fit_queue_or_cannot_run(dry_run):
    flags = "--backend turbomind --gpu-memory 24GiB -c 1 12 64 -pt 2048 100000 -ct 2048 96"
    output = dry_run({}, flags)
    # 24 - 14.96 GiB, less 0.5 to 3 GiB, times 0.8, in blocks of 64 tokens of 128 KiB.
    assert "bfloat16 15.0 GiB 128 KiB 4.83 GiB to 6.83 GiB 39,552 to 55,936" in output
    assert "c1 2048→2048 1 4,096 512 MiB fits c1 100000→96 1 100,096 12.2 GiB too long" in output
    assert "c12 2048→2048 12 4,096 6.00 GiB fits or will queue" in output
    assert "c64 2048→2048 64 4,096 32.0 GiB will queue" in output
    assert "6 points, 6 model loads" in output and "max_batch_size≥64 session_len≥100162" in output
    assert "estimated from config.json" in output


@pytest.mark.parametrize("engine", ["transformers", "turbomind --session-len 4096"])
def test_a_request_beyond_the_context_does_not_fit(dry_run, engine):
    flags = f"--backend {engine} --gpu-memory 80GiB -c 1 -pt 8000 -ct 128"
    output = dry_run({"max_position_embeddings": 4096}, flags)
    assert re.search(r"8,128 \S+ \S+ too long", output) and "own context is 4,096 tokens" in output
    assert "too long" not in dry_run({"max_position_embeddings": 4096}, flags.replace("80GiB", "8GiB"))


def test_each_variant_gets_its_own_prediction(dry_run):
    flags = "--backend pytorch --gpu-memory 11GiB --vary tp=1,2,3,16 -c 4 -pt 64 -ct 64 --repeat 2"
    output = dry_run({}, flags)
    verdicts = re.findall(r"tp=\d+ 4 128 \S+ \S+ (will not load|fits or will not load|fits)", output)
    assert verdicts == ["will not load", "fits or will not load", "will not load", "fits"]
    assert "tp=3 does not divide" in output and "tp=16 exceeds its 8 KV heads" in output
    assert "4 points × 2 repeats, 8 model loads" in output


def test_a_small_batch_size_queues_and_a_quantized_cache_fits(dry_run):
    flags = "--backend turbomind --gpu-memory 24GiB -c 16 -pt 2048 -ct 2048"
    assert "8.00 GiB will queue" in dry_run({}, flags)
    assert "2.12 GiB fits" in dry_run({}, f"{flags} --quant-policy 4")
    assert "2.12 GiB will queue" in dry_run({}, f"{flags} --quant-policy 4 --max-batch-size 8")


@pytest.mark.parametrize(
    ("backend", "model_type", "need"),
    [
        ("turbomind", "mistral", "1.00 GiB"),
        ("pytorch", "mistral", "136 MiB"),
        ("pytorch", "gemma2", "1.00 GiB"),
        ("transformers", "gemma2", "592 MiB"),
    ],
)
def test_sliding_windows_follow_each_engine(dry_run, backend, model_type, need):
    config = {"model_type": model_type, "sliding_window": 1024, "head_dim": 128}
    assert f"8,192 {need} fits" in dry_run(
        config, f"--backend {backend} --gpu-memory 80GiB -c 1 -pt 8191 -ct 1"
    )


def test_a_state_for_each_request_decides_a_verdict(dry_run, tmp_path):
    weights = {"model.layers.0.mlp.up_proj.weight": ("BF16", [2**16, 2**17])}  # 16 GiB
    model = write_model(tmp_path / "hybrid", LLAMA_3_8B | GATED_DELTA, weights)
    flags = "--gpu-memory 24GiB -c 4 512 -pt 32 -ct 32"
    # 24 layers keep 32 matrices of 128 × 128 and 4 × 8,192 inputs. The tokens of 512 requests take only 1 GiB.
    pooled = dry_run(model, f"--backend turbomind {flags}")
    assert "16.0 GiB 32.0 KiB 25.5 MiB" in pooled and "a state for each request in 24 of 32 layers" in pooled
    assert "4 64 110 MiB fits" in pooled and "512 64 13.8 GiB will queue" in pooled
    reserved = dry_run(model, f"--backend pytorch {flags}")
    assert "states of a full batch take 12.8 GiB" in reserved and "4 64 110 MiB will not load" in reserved
    assert "110 MiB fits" in dry_run(model, f"--backend pytorch {flags} --max-batch-size 4")
    refused = dry_run(model, f"--backend transformers {flags}")
    assert "49.5 MiB" in refused and "has no cache for linear_attention layers" in refused


def test_experts_and_a_draft_model_count(dry_run, tmp_path):
    mixtral = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32000}
    output = dry_run(mixtral, "--backend turbomind --gpu-memory 80GiB")
    assert "87.0 GiB" in output and "will not load" in output and "all 8 experts are resident" in output
    draft = write_model(tmp_path / "draft", LLAMA_3_8B | {"num_hidden_layers": 1})
    flags = f"--backend pytorch --speculative-algorithm eagle3 --speculative-draft-model {draft}"
    assert "17.3 GiB 132 KiB" in dry_run({}, flags)


def test_what_is_not_known_is_said(dry_run):
    flags = "--backend pytorch -c 1 -pt 32 -ct 32"
    no_gpu = dry_run({}, flags)
    assert "8.00 MiB unknown" in no_gpu and "--gpu-memory 80GiB" in no_gpu
    strange = dry_run({"layer_types": ["novel_attention"] * 32}, f"{flags} --gpu-memory 80GiB")
    assert "layers of the kind 'novel_attention', which we do not know" in strange and "64 unknown" in strange
    unread = dry_run("./nowhere", f"{flags} --gpu-memory 80GiB")
    assert "no such folder" in unread and "float16" not in unread and "Predicted for" not in unread
    assert "no readable config.json" in dry_run(".", f"{flags} --gpu-memory 80GiB")
    assert "No memory is predicted with --dp" in dry_run({}, "--backend turbomind --dp 2")


def test_other_backends_show_points_and_loads_alone(dry_run):
    for flags, reason in (
        ("--backend simulated --reuse-engine", "20 points, 1 model load "),
        ("--backend some_module:Engine --engine-option api_key=hunter22", "a plug-in sizes its own"),
        ("--url http://me:hunter22@127.0.0.1:9", "20 points, 0 model loads"),
    ):
        output = dry_run("served", flags)
        assert reason in output and "c64 2048→2048" in output
        assert "verdict" not in output and "hunter22" not in output


def test_traffic_gives_upper_bounds_and_a_search_its_ends(dry_run):
    flags = "--backend turbomind --gpu-memory 24GiB --dataset-name random --random-input-len 960"
    assert "≤ 32.0 GiB may queue" in dry_run({}, f"{flags} --random-output-len 64", ["throughput"])
    output = dry_run({}, "--backend turbomind --gpu-memory 24GiB --slo ttft.p99<=1s", ["capacity"])
    assert "bounds of the capacity search" in output and "c256 128→128 256 256 8.00 GiB will queue" in output


@pytest.mark.parametrize(
    ("common", "flag", "option", "effect"),
    [
        ("--backend turbomind -c 64", "--dp 2", "dp=2", "max_batch_size=32"),
        ("--backend pytorch -c 1", "--cache-block-seq-len 256", "block_size=256", "32.0 MiB fits"),
        ("--backend transformers -c 1", "--device cpu", "device=cpu", "float32"),
    ],
)
def test_an_engine_option_counts_like_its_flag(dry_run, common, flag, option, effect):
    common += " --gpu-memory 80GiB --dataset-name random --random-input-len 8 --random-output-len 8"
    for spelling in (flag, f"--engine-option {option}"):
        assert effect in dry_run({}, f"{common} {spelling}", ["throughput"])


@pytest.mark.slow
def test_the_gpus_found_count_with_what_others_hold(tmp_path):
    driver = Driver.create(tmp_path, count=2)
    driver.set(1, used=70 * GIB)
    model = write_model(tmp_path / "model", LLAMA_3_8B)
    flags = ("--backend", "turbomind", "--dry-run", "-c", 1, "-pt", 32, "-ct", 32)
    varied = cli(tmp_path, model, *flags, "--vary", "tp=1,4", env=driver.env).stdout
    assert re.search(r"tp=1 .* fits", varied) and re.search(r"tp=4 .* will not load", varied)
    assert "it needs 4 GPUs and finds 2" in varied
    busy = cli(tmp_path, model, *flags, "--gpus", 1, env=driver.env).stdout
    assert "10.0 GiB free" in busy and re.search(r"c1 .* will not load", busy)


def allocated(tmp_path, model, *flags, env=None):
    done = measure(tmp_path, model, *ONE_REQUEST, *flags, env=env)
    assert done.status == 0, done.output
    (point,) = done.points
    assert {point["sources"][f"memory.{name}"] for name in ("weights_bytes", "kv_pool_bytes")} == {"engine"}
    return point["memory"], {name: point[name] for name in ("max_batch_size", "session_len")}


def predict(model, name, options, room):
    return BACKENDS[name].memory_rule(model, options, BACKENDS[name].layout, room)


def assert_within_two_percent(prediction, free_bytes, memory):
    predicted = {
        "weights_bytes": prediction.weights_bytes,
        "kv_bytes_per_token": prediction.kv_bytes_per_token,
        "kv_pool_bytes": prediction.pool_tokens(free_bytes) * prediction.kv_bytes_per_token,
    }
    real = {name: memory[name] for name in predicted}
    print(predicted, real)
    assert predicted == pytest.approx(real, rel=0.02)


@pytest.mark.extras
@pytest.mark.parametrize("name", ["tiny", "demo"])
def test_transformers_allocates_what_was_predicted(tmp_path, name):
    model = str(tiny_model()) if name == "tiny" else DEMO
    memory, options = allocated(tmp_path, model, "--backend", "transformers", "--device", "cpu")
    assert_within_two_percent(
        predict(model, "transformers", options, Room(0, "", on_cpu=True)), 4 * GIB, memory
    )


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "version"),
    [
        pytest.param("tiny", "0.10.1", marks=pytest.mark.all_releases),
        ("tiny", "0.18.0"),
        pytest.param("demo", "0.18.0", marks=pytest.mark.all_releases),
    ],
)
def test_lmdeploy_allocates_what_was_predicted(tmp_path, name, version):
    from huggingface_hub import snapshot_download

    model = (
        str(tiny_model())
        if name == "tiny"
        else snapshot_download(DEMO, allow_patterns=["*.json", "*.safetensors"])
    )
    python, env = release(version)
    flags = ("--backend", "pytorch", "--python", python, "--cache-max-entry-count", 0.3)
    memory, options = allocated(tmp_path, model, *flags, env=env | {"CPU_SHIM_FREE_MB": "1024"})
    prediction = predict(model, "pytorch", options | {"cache_max_entry_count": 0.3}, None)
    assert_within_two_percent(prediction, GIB, memory)
    assert footprint(model, {}, BACKENDS["pytorch"].layout).weights_bytes == prediction.weights_bytes


_SMALL_MODELS = """
import json, sys, transformers
from profile_generation.worker.engines.transformers.engine import TransformersEngine
common = dict(vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=4,
              num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, bos_token_id=0, eos_token_id=1)
families = dict(
    deepseek_v3=dict(num_key_value_heads=4, kv_lora_rank=32, q_lora_rank=48, qk_rope_head_dim=16,
                     qk_nope_head_dim=32, v_head_dim=32, n_routed_experts=4, num_experts_per_tok=2,
                     n_group=1, topk_group=1, moe_intermediate_size=64, first_k_dense_replace=1),
    gemma2=dict(head_dim=32, sliding_window=128),
    gemma4_text=dict(head_dim=32, global_head_dim=64, sliding_window=128,
                     layer_types=["sliding_attention", "full_attention"] * 2, vocab_size_per_layer_input=512,
                     hidden_size_per_layer_input=8),
    mixtral=dict(num_local_experts=4),
)
found = {}
for family, own in families.items():
    folder = f"{sys.argv[1]}/{family}"
    config = transformers.AutoConfig.for_model(family, **common | own)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    engine = TransformersEngine(folder, json.loads(sys.argv[2]))
    found[folder] = engine.memory()
    engine.close()
print(json.dumps(found))
"""


@pytest.mark.extras
def test_so_it_does_with_latent_attention_windows_and_experts(tmp_path):
    options = {"max_batch_size": 4, "session_len": 1024, "device": "cpu"}
    command = [sys.executable, "-c", _SMALL_MODELS, tmp_path, json.dumps(options)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert len(found) == 4
    for folder, memory in found.items():
        prediction = predict(folder, "transformers", options, Room(0, "", on_cpu=True))
        pool_bytes = prediction.pool_tokens(GIB) * prediction.kv_bytes_per_token
        real = (memory["weights_bytes"], memory["kv_pool_bytes"])
        assert (prediction.weights_bytes, pool_bytes) == pytest.approx(real, rel=0.02)
