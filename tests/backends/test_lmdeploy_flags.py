"""Engine flags against the real config classes of each release."""

import json
import subprocess

import pytest

from profile_generation.backends.interpreter import inspect_interpreter
from profile_generation.backends.resolve import gpus_needed, resolve
from profile_generation.errors import UsageError
from profile_generation.settings.settings import ENGINE_FLAGS, make_settings
from profile_generation.settings.variants import Variant
from profile_generation.worker.engines.lmdeploy import flags, releases
from tests.support.command import ROOT, environment
from tests.support.lmdeploy_envs import each_release, release

#: For each flag a value that is no default, and the PyTorch engine's field where it has another name.
VALUES = {
    "tp": 4,
    "dp": 2,
    "cp": 2,
    "ep": 4,
    "session_len": 777,
    "max_batch_size": 7,
    "cache_max_entry_count": 0.3,
    "cache_block_seq_len": 32,
    "enable_prefix_caching": True,
    "quant_policy": 8,
    "model_format": "fp8",
    "dtype": "bfloat16",
    "device": "ascend",
    "rope_scaling_factor": 2.0,
    "eager_mode": True,
    "communicator": "native",
    "num_tokens_per_iter": 99,
    "max_prefill_iters": 3,
    "async_": 0,
    "distributed_executor_backend": "mp",
    "speculative_algorithm": "dflash",
    "speculative_draft_model": "draft",
    "speculative_num_draft_tokens": 5,
    "speculative_dflash_block_size": 6,
    "dllm_block_length": 4,
    "dllm_denoising_steps": 2,
    "dllm_unmasking_strategy": "sequential",
    "dllm_confidence_threshold": 0.5,
}
PYTORCH_FIELDS = {
    "cache_block_seq_len": "block_size",
    "device": "device_type",
    "speculative_algorithm": "method",
    "speculative_draft_model": "model",
    "speculative_num_draft_tokens": "num_speculative_tokens",
    "speculative_dflash_block_size": "dflash_block_size",
}
DFLASH = {"speculative_algorithm": "dflash", "speculative_dflash_block_size": 8}
BUILD = """
import json, sys
from profile_generation.worker.engines.lmdeploy import loading, readings
from profile_generation.protocol.failures import InputError
built = {}
for backend, options in json.loads(sys.argv[1]).items():
    configs = loading.build_configs(backend, options).values()
    built[backend] = {name: value for c in configs for name, value in readings.plain_fields(c).items()}
try:
    loading.build_configs("turbomind", {"no_such_field": 1})
except InputError as error:
    built["refusal"] = str(error)
print(json.dumps(built))
"""


def resolved(version=None, command="sweep", varied=None, **given):
    python = {"python": release(version)[0]} if version else {}
    return resolve(Variant(make_settings(command, {"model": "m", **python, **given}), varied or {}))


def refusal(*arguments, **given):
    with pytest.raises(UsageError) as error:
        resolved(*arguments, **given)
    return str(error.value)


def codes(variant):
    return [code for code, _ in variant.warnings]


def test_every_engine_flag_is_in_the_table():
    assert set(flags.FLAGS) == set(VALUES) == set(ENGINE_FLAGS) - {"trust_remote_code"}


@pytest.mark.extras
@pytest.mark.parametrize("version", each_release())
def test_each_flag_reaches_its_field_or_is_refused(version):
    python, env = release(version)
    installed = inspect_interpreter(str(python)).config_fields
    taken = {backend: {} for backend in releases.BACKENDS}
    for backend, options in taken.items():
        fields = installed[flags.CONFIG_CLASSES[backend]]
        if backend == "pytorch":
            fields = fields + installed.get("SpeculativeConfig", [])
        for name, value in VALUES.items():
            field = PYTORCH_FIELDS.get(name, name) if backend == "pytorch" else name
            needs = {"speculative_algorithm": "dflash"} if name.startswith("speculative") else {}
            try:  # capacity has no upstream script, so nothing is let through with a warning
                options |= resolved(
                    version, "capacity", backend=backend, **needs | {name: value}
                ).settings.engine_flags()
            except UsageError as error:
                assert field not in fields or "before lmdeploy" in str(error), (backend, name)
                assert "It is taken by --backend" in str(error)
            else:
                assert field in fields, (backend, name)

    command = [python, "-c", BUILD, json.dumps(taken)]
    done = subprocess.run(command, cwd=ROOT, env=environment(env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout.splitlines()[-1])
    assert "no_such_field" in built["refusal"]
    for backend, options in taken.items():
        renamed = PYTORCH_FIELDS if backend == "pytorch" else {}
        assert len(options) >= 5
        assert {name: built[backend][renamed.get(name, name)] for name in options} == options


@pytest.mark.extras
@pytest.mark.parametrize(
    ("version", "given", "words"),
    [
        ("0.4.2", {"backend": "turbomind", "dtype": "float16"}, "--backend turbomind from lmdeploy 0.6.1"),
        ("0.4.2", {"backend": "turbomind", "eager_mode": True}, "--backend pytorch from lmdeploy 0.6.0"),
        ("0.10.1", {"backend": "turbomind", "cp": 2}, "from lmdeploy 0.11.0"),
        ("0.18.0", {"backend": "pytorch", "communicator": "nccl"}, "taken by --backend turbomind"),
        ("0.18.0", {"backend": "turbomind", "num_tokens_per_iter": 8}, "before lmdeploy 0.12.0"),
        ("0.18.0", {"backend": "turbomind", "quant_policy": "fp8"}, "--backend pytorch from lmdeploy 0.14.0"),
        ("0.18.0", {"backend": "pytorch", "device": "cpu"}, "taken by --backend transformers"),
        ("0.18.0", {"backend": "pytorch", "speculative_draft_model": "d"}, "--speculative-algorithm"),
        ("0.18.0", {"backend": "turbomind", "engine_option": "cache_chunksize=1"}, "mean 'cache_chunk_size'"),
        ("0.18.0", {"backend": "turbomind", "engine_option": "num_gpu_blocks=1"}, "by --backend pytorch"),
        (
            "0.18.0",
            {"backend": "turbomind", "engine_option": "rope_scaling_factor=2"},
            "before lmdeploy 0.14",
        ),
        ("0.18.0", {"backend": "pytorch", "engine_option": "thread_safe=true"}, "one event loop"),
        (
            "0.18.0",
            {"backend": "pytorch", "engine_option": "block_size=16", "cache_block_seq_len": 32},
            "set one thing",
        ),
        ("0.18.0", {"backend": "pytorch", **DFLASH, "speculative_num_draft_tokens": 2}, "Leave one out"),
        ("0.18.0", {"backend": "turbomind", "torch_trace": True}, "--worker-prefix 'nsys profile"),
        ("0.18.0", {"backend": "pytorch", "torch_trace": True, "dp": 2}, "no trace at shutdown"),
        ("0.18.0", {"backend": "pytorch", "dp": 2, "tp": 2}, "LMDEPLOY_DP_MASTER_ADDR"),
        ("0.18.0", {"backend": "pytorch", "engine_option": "tp=abc"}, "tp: expected a whole number"),
        ("0.18.0", {"backend": "turbomind", "engine_option": "devices=1"}, "a list such as [0,1]"),
        ("0.18.0", {"backend": "turbomind", "engine_option": "device_num=x"}, "device_num: expected"),
        ("0.4.2", {"backend": "pytorch", "torch_trace": True, "tp": 2}, "lmdeploy 0.9.0 or later"),
        ("0.4.2", {"backend": "transformers"}, "transformers 4.41.2 is older than 5.27"),
        (None, {"backend": "transformers", "tp": 2}, "taken by --backend turbomind or --backend pytorch"),
        (None, {"backend": "simulated", "engine_option": "stepms=1"}, "Did you mean 'step_ms'"),
        (None, {"backend": "simulated", "torch_trace": True}, "no torch operators"),
        (None, {"backend": "openai", "url": "localhost:1", "tp": 2}, "no effect on a server"),
        (None, {"backend": "openai", "url": "localhost:1", "torch_trace": True}, "cannot see into a server"),
        (None, {"backend": "openai", "url": "localhost:1", "python": "python3"}, "not for a server"),
        (None, {"server_cmd": "serve {port}", "tp": 2}, "Put {tp} in --server-cmd"),
    ],
)
def test_what_would_have_no_effect_is_refused(version, given, words):
    assert words in refusal(version, **given)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("command", "backend", "name", "value"),
    [
        ("sweep", "turbomind", "eager_mode", True),
        ("sweep", "turbomind", "rope_scaling_factor", 2),
        ("sweep", "pytorch", "model_format", "hf"),
        ("throughput", "pytorch", "communicator", "native"),
    ],
)
def test_what_upstream_accepted_is_dropped_with_a_warning(command, backend, name, value):
    variant = resolved("0.18.0", command, backend=backend, tp=2, **{name: value})
    assert codes(variant) == ["flag_ignored"]
    assert variant.settings.engine_flags() == {"tp": 2}
    assert "no effect" in refusal("0.18.0", command, {name: value}, backend=backend, **{name: value})


@pytest.mark.extras
def test_a_pytorch_rank_needs_its_peers_unless_upstream_dropped_dp(monkeypatch):
    variant = resolved("0.18.0", "throughput", backend="pytorch", tp=2, dp=2)
    assert (codes(variant), variant.settings.engine_flags()) == (["flag_ignored"], {"tp": 2})
    monkeypatch.setenv("LMDEPLOY_DP_MASTER_ADDR", "127.0.0.1")
    assert codes(resolved("0.18.0", backend="pytorch", tp=2, dp=2)) == ["single_dp_rank"]


@pytest.mark.extras
def test_an_install_command_ends_its_message_so_that_it_can_be_copied():
    assert refusal("0.4.2", backend="transformers").endswith("install 'transformers>=5.27,<6' torch")
    assert refusal(backend="pytorch").endswith("install lmdeploy")


@pytest.mark.extras
def test_upstreams_command_line_runs_where_auto_takes_transformers(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    variant = resolved(tp=2, dtype="float16")
    assert (variant.settings.backend, codes(variant)) == ("transformers", ["backend_auto", "flag_ignored"])
    assert variant.settings.engine_flags() == {"dtype": "float16"}


@pytest.mark.extras
def test_a_value_that_asks_for_nothing_is_no_error():
    variant = resolved("0.4.2", backend="turbomind", dp=1, device="cuda", eager_mode=False, dtype="auto")
    assert (variant.warnings, variant.settings.engine_flags()) == ((), {})


def test_plug_ins_and_server_commands_get_their_flags():
    plug_in = resolved(backend="tests.support.engines:Faulty", cp=2, engine_option="anything=1")
    server = resolved(server_cmd="serve {port} {tp} {batch-size}", tp=2, engine_option="batch-size=1")
    assert (plug_in.settings.engine_flags(), plug_in.warnings) == ({"cp": 2}, ())
    assert (server.settings.backend, server.settings.engine_flags()) == ("openai", {"tp": 2})


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ({"backend": "turbomind", "tp": 2, "dp": 2}, 4),
        ({"backend": "turbomind", "tp": 4, "cp": 2}, 4),
        ({"backend": "turbomind", "tp": 4, "engine_option": "devices=[0, 1]"}, 2),
        ({"backend": "pytorch", "tp": 4, "dp": 2}, 4),
        ({"backend": "pytorch", "engine_option": "ep=8"}, 8),
        ({"backend": "transformers", "device": "cpu"}, 0),
        ({"backend": "simulated"}, 1),
        ({"backend": "openai", "url": "localhost:1"}, 0),
    ],
)
def test_gpus_needed(given, count):
    assert gpus_needed(make_settings("sweep", given)) == count
