"""Hugging Face transformers, with its continuous batching."""

import math
from collections.abc import Mapping
from typing import Any

from profile_generation.backends.backend import Advice, Backend, NotInstalled, Warnings, option_count
from profile_generation.backends.interpreter import Interpreter
from profile_generation.backends.memory import Prediction
from profile_generation.errors import UsageError
from profile_generation.settings.settings import Settings
from profile_generation.system.cgroup import free_host_bytes
from profile_generation.worker.engines.lmdeploy.releases import parse_release, release_name
from profile_generation.worker.engines.options import (
    TRANSFORMERS_OPTIONS,
    transformers_block_refusal,
    transformers_block_tokens,
    transformers_pool_tokens,
)
from profile_generation.worker.engines.transformers.loading import OLDEST_RELEASE

#: Engines that depend on particular releases of transformers.
_PINNING = ("lmdeploy", "vllm", "sglang")


class _Memory(Prediction):
    beyond_positions = "fail"
    smaller_model = "a quantized model, or a backend that can use several GPUs"

    @property
    def block_tokens(self) -> int:
        return transformers_block_tokens(self.options)

    @property
    def obstacle(self) -> str | None:
        shape = self.held.checkpoint.shape
        for layer in shape.layers if shape else ():
            if layer.kind not in ("full_attention", "sliding_attention"):
                return f"transformers' continuous batching has no cache for {layer.kind} layers"
            if layer.attention is None:
                return "transformers' continuous batching cannot share a cache between layers"
        return super().obstacle

    @property
    def context_tokens(self) -> float:
        return min(super().context_tokens, self.held.checkpoint.max_positions or math.inf)

    def pool_by_rule(self, free_bytes: float, token_bytes: float) -> int:
        return transformers_pool_tokens(self.options, token_bytes, free_bytes)


class Transformers(Backend):
    name = "transformers"
    target = "transformers.engine:TransformersEngine"
    packages = ("transformers", "torch")
    options = TRANSFORMERS_OPTIONS
    samples_each_request = False
    advice = Advice(
        less_memory="lower --cache-max-entry-count",
        more_cache="enlarge the cache (--cache-max-entry-count)",
        more_requests="raise --max-batch-size or the KV pool (--cache-max-entry-count)",
        more_context="raise --session-len",
        prefix_caching="add --enable-prefix-caching",
        shorter_steps="lower --engine-option max_batch_tokens",
    )
    memory_rule = _Memory
    chosen_options = (
        *Backend.chosen_options,
        "cache_block_seq_len",
        "max_batch_tokens",
        "max_blocks_per_request",
    )
    server_packages = ("fastapi", "uvicorn", "pydantic", "openai")
    server_command = (
        "{python} -m transformers.cli.transformers serve {model} --continuous-batching "
        "--host 127.0.0.1 --port {port}"
    )

    def installed_in(self, interpreter: Interpreter, settings: Settings, subject: str) -> Backend:
        found, wanted = interpreter.packages, release_name(OLDEST_RELEASE)
        if missing := [name for name in self.packages if name not in found]:
            problem = f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not installed."
        elif parse_release(found["transformers"]) < OLDEST_RELEASE:
            problem = f"transformers {found['transformers']} is older than {wanted}."
        else:
            return self
        needed = f"'transformers>={wanted},<6' torch"
        command = f"{interpreter.pip} install {needed}"
        if "lmdeploy" in found:
            problem += " lmdeploy's engines are --backend turbomind and pytorch."
        if pinning := next((name for name in _PINNING if name in found), None):
            problem += (
                f" A newer transformers can break this {pinning}, so install that elsewhere"
                " and add --python hf/bin/python."
            )
            command = f"python -m venv hf && hf/bin/pip install {needed}"
        raise NotInstalled(f"{subject} cannot run: in {interpreter.executable}, {problem}", command)

    def offer(self, flag: str, value: object) -> str | None:
        return None if flag == "device" and value not in (None, "cpu", "cuda") else super().offer(flag, value)

    def option_for(self, flag: str) -> str:
        return {"cache_max_entry_count": "num_blocks", "eager_mode": "use_cuda_graph"}.get(flag, flag)

    def prepare(self, settings: Settings, varied: Mapping[str, Any]) -> tuple[Settings, Warnings]:
        options = settings.asked_options()
        if "cache_block_seq_len" in options:
            option_count(settings, "cache_block_seq_len")  # It refuses a value that is no count.
        if refusal := transformers_block_refusal(options):
            raise UsageError(refusal)
        return settings, []

    def host_bytes(self, device: str | None, has_gpu: bool) -> int | None:
        return free_host_bytes() if device == "cpu" or not (has_gpu or device) else None
