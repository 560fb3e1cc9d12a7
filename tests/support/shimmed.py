"""The published vLLM and SGLang, run on the CPU by the shims in `shims/`, inside a network namespace.

The scheduler, the cache and the server are real. A step takes a known time, which `shims/step_cost.py` sets
and logs. `python -m tests.support.shimmed vllm` builds an interpreter and prints it, and
`python -m tests.support.shimmed vllm COMMAND…` runs a command in a namespace, with the shim's variables.

    with Shimmed("vllm", tmp_path, STEP_MS=50) as engine:
        url = engine.start_server("--max-model-len", 1024)
        done = engine.measure(tmp_path, tiny_model(), "--url", url, "-c", 2, "-pt", 32, "-ct", 8)
        truth = engine.steps()
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support.command import environment
from tests.support.environments import built_once, interpreter, package_folder
from tests.support.namespace import Namespace
from tests.support.tiny_model import tiny_model

ENGINES = ("vllm", "sglang")
#: SGLang's scheduler spins unless it may sleep. It also really allocates its pool, so always give that a size.
SGLANG_OPTIONS = {"device": "cpu", "attention_backend": "torch_native", "sleep_on_idle": True}
#: SGLang queues requests that ignore the end token until they surely fit, so its own test switch retracts some.
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "25"}
VARIABLES = {
    **dict.fromkeys(
        ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"
    ),
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "llama_only",
    # A start is nearly all imports. These spare it a second round of them, and compiling them every time.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "PYTHONDONTWRITEBYTECODE": "",
}

_SHIMS = Path(__file__).with_name("shims")
_ENTRY_POINTS = {
    "vllm": "[vllm.platform_plugins]\ncpu_shim = vllm_cpu_shim:platform\n",
    "sglang": "[sglang.srt.plugins]\ncpu_shim = sglang_cpu_shim:register\n",
}
_SERVERS = {
    "vllm": "-m vllm.entrypoints.cli.main serve",
    "sglang": "-m sglang.launch_server --device cpu --attention-backend torch_native --max-total-tokens 16384 "
    "--sleep-on-idle --enable-metrics --model-path",
}


def python_of(engine):
    """The interpreter to give to `--python`. It has the engine's own libraries, and this environment's torch."""
    shim = _SHIMS / f"{engine}_cpu"

    def link_torch(folder):
        folder.mkdir()
        for path in torch:
            (folder / path.name).symlink_to(path)

    def register_shim(folder):
        (info := folder / "cpu_shim-0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-shim\nVersion: 0\n")
        (info / "entry_points.txt").write_text(_ENTRY_POINTS[engine])

    torch = sorted(Path(sysconfig.get_path("purelib")).resolve().glob("*torch*"))
    folders = [
        # Resolving dependencies would bring a CUDA stack.
        package_folder(engine, "--no-deps", *(shim / "requirements.txt").read_text().split()),
        built_once("torch", torch, link_torch),
        built_once("shim-" + engine, _ENTRY_POINTS[engine], register_shim),
        _SHIMS,
        shim,
    ]
    imports = ["import absent_packages"] if engine == "sglang" else []
    return interpreter(engine, [*(str(folder.resolve()) for folder in folders), *imports])


class Shimmed(Namespace):
    """A namespace for one engine. `cost` holds settings of `shims/step_cost.py`, and `folder` gets the logs."""

    def __init__(self, engine, folder, **cost):
        self.engine, self.python, self.folder = engine, python_of(engine), Path(folder)
        self._step_log, self._cost_file = self.folder / "steps.jsonl", self.folder / "cost.json"
        self._step_log.touch()
        self.set_cost(**cost)
        super().__init__(
            VARIABLES | {"CPU_SHIM_LOG": str(self._step_log), "CPU_SHIM_SETTINGS": str(self._cost_file)}
        )

    def set_cost(self, **cost):
        """From the next step on. What is left out returns to its default."""
        scratch = self._cost_file.with_suffix(".tmp")
        scratch.write_text(json.dumps(cost))
        scratch.replace(self._cost_file)

    def steps(self, start_s=0.0, end_s=float("inf")):
        """The logged steps that ended in this span of the monotonic clock."""
        whole_lines = self._step_log.read_text().split("\n")[:-1]
        return [step for step in map(json.loads, whole_lines) if start_s <= step["end"] <= end_s]

    def server_words(self, *flags, model=None, port=8000):
        """The command of the engine's own server, which lists the model under its path."""
        address = ["--host", "127.0.0.1", "--port", port]
        return [
            *map(str, (self.python, *_SERVERS[self.engine].split(), model or tiny_model(), *address, *flags))
        ]

    def start_server(self, *flags, model=None, port=8000):
        """Returns its URL, which only what runs in this namespace can reach."""
        url = f"http://127.0.0.1:{port}"
        words = self.server_words(*flags, model=model, port=port)
        self.serve(words, url + "/health", self.folder / f"server-{port}.log")
        return url

    def pool_options(self, tokens):
        """The options for a KV pool that gives out this many tokens, in blocks of 16, and runs on the shim."""
        if self.engine == "vllm":
            return {"cache_block_seq_len": 16, "num_gpu_blocks_override": tokens // 16 + 1}
        return {"cache_block_seq_len": 16, **SGLANG_OPTIONS, "max_total_tokens": tokens}

    def in_process(self, pool_tokens=16384, **options):
        """The flags that run the engine in the worker, with `options` as `--engine-option`."""
        words = ["--backend", self.engine, "--python", self.python]
        options = self.pool_options(pool_tokens) | options
        return words + [
            word for pair in options.items() for word in ("--engine-option", "{}={}".format(*pair))
        ]


if __name__ == "__main__":
    name, *command = sys.argv[1:]
    print(python_of(name), flush=True)
    if command:
        with tempfile.TemporaryDirectory() as logs, Shimmed(name, logs) as shimmed:
            sys.exit(subprocess.call([*shimmed.prefix, *command], env=environment(shimmed.env)))
