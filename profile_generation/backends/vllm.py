"""vLLM's `AsyncLLM`. Its flags and release rules are beside the worker's engine."""

import math
from collections.abc import Mapping
from typing import Any

from profile_generation.backends.backend import OVERLAP, PREFILL_STEP, STAGES, Advice, Warnings
from profile_generation.backends.keyword_engine import KeywordEngine, KeywordEngineMemory
from profile_generation.backends.memory import Room
from profile_generation.checkpoint.footprint import Layout
from profile_generation.settings.settings import Settings
from profile_generation.worker.engines.vllm import releases

_SHARE = "--engine-option gpu_memory_utilization"
_OWN_OPTIONS = {
    "cache_max_entry_count": "gpu_memory_utilization=SHARE, a share of the whole GPU that includes the weights",
    "quant_policy": "kv_cache_dtype=NAME, whose other formats are not lmdeploy's",
    "cp": "decode_context_parallel_size=N, which divides the GPUs of --tp",
    "ep": "enable_expert_parallel=true, which spreads the experts over all its GPUs",
    "model_format": "quantization=NAME",
    "rope_scaling_factor": "hf_overrides={...}, with the RoPE entry of the model's config",
    "num_tokens_per_iter": "max_num_batched_tokens=N",
    "async_": "async_scheduling=true|false",
    "speculative_dflash_block_size": "speculative_config={...}",
}

_RESERVED = {"model": "the model is the command's MODEL"}


class _Memory(KeywordEngineMemory):
    def __init__(self, model: str, options: Mapping[str, Any], layout: Layout, room: Room | None) -> None:
        large = room and room.total_bytes >= 70 * 2**30 and "a100" not in room.description.lower()
        super().__init__(model, options, layout, room)
        self.options["max_batch_size"] = self.number("max_batch_size", 1024 if large else 256)
        self._share = self.number("gpu_memory_utilization", 1.0)

    @property
    def rule_note(self) -> str:
        return (
            f"vLLM takes up to {self._share:.0%} of the whole GPU for weights, overhead and KV pool, unless the pool's size is "
            "given. It starts only if the pool holds one request of the whole context, which --session-len lowers."
        )

    @property
    def obstacle(self) -> str | None:
        is_cap = self.options["enable_extensible_kv_cache"]
        if self.room and not is_cap and self.room.free_bytes < self._share * self.room.total_bytes:
            return f"less than {self._share:.0%} of the GPU is free; lower {_SHARE}"
        return super().obstacle

    def pool_by_rule(self, free_bytes: float, token_bytes: float) -> int:
        assert self.room is not None
        left_alone_bytes = max(0, self.room.free_bytes - self._share * self.room.total_bytes)
        pool_bytes = self.number("kv_cache_memory_bytes", free_bytes - left_alone_bytes)
        blocks = int(self.number("num_gpu_blocks_override", pool_bytes / token_bytes / self.block_tokens))
        # A context of -1 shrinks to fit the pool.
        fixed = self.options.get("session_len") != -1 and math.isfinite(self.context_tokens)
        needed_bytes = self.request_bytes(int(self.context_tokens) if fixed else 1) or 0
        if blocks * self.block_tokens * token_bytes < needed_bytes:
            return 0
        return (blocks - 1) * self.block_tokens  # One block is reserved.


class Vllm(KeywordEngine):
    name, label, config_class = "vllm", "vLLM", "EngineArgs"
    target = "vllm.engine:VllmEngine"
    packages = ("vllm",)
    oldest, newest, keywords = releases.OLDEST, releases.NEWEST, releases.KEYWORDS
    #: Its build decides the hardware, and the worker checks that this is what was asked for.
    other_flags = ("device",)
    own_options = _OWN_OPTIONS
    reserved = _RESERVED
    gpu_factors = (
        *("tensor_parallel_size", "data_parallel_size"),
        *("pipeline_parallel_size", "prefill_context_parallel_size"),
    )
    unpredictable = (
        *("pipeline_parallel_size", "prefill_context_parallel_size", "decode_context_parallel_size"),
        *("quantization", "cpu_offload_gb"),
    )
    advice = Advice(
        less_memory=f"give a smaller {_SHARE}, a smaller --session-len or a higher --tp",
        more_cache=f"enlarge the cache ({_SHARE}, --quant-policy fp8, --tp)",
        more_requests=f"raise --max-batch-size or the KV pool ({_SHARE})",
        more_context="raise --session-len",
        prefix_caching="add --enable-prefix-caching",
        shorter_steps="lower --engine-option max_num_batched_tokens",
        short_prompts_first="to let short prompts pass, at a cost to the long ones, "
        "set --engine-option long_prefill_token_threshold to a few hundred",
    )
    layout = Layout(
        narrows_float32=True, packs_index=True, heeds_fp8_cache=True, hub_switches=("VLLM_USE_MODELSCOPE",)
    )
    memory_rule = _Memory
    server_command = "{python} -m vllm.entrypoints.cli.main serve {model} --host 127.0.0.1 --port {port}"

    def prepare(self, settings: Settings, varied: Mapping[str, Any]) -> tuple[Settings, Warnings]:
        settings, warnings = super().prepare(settings, varied)
        rules = releases.rules_for(self.release)
        known = {"queue time": rules.times_requests, "preemptions": rules.counts_preemptions}
        if lacking := [name for name, reported in known.items() if not reported]:
            message = (
                f"vLLM {self.version} does not tell a request's {' or '.join(lacking)}, so those figures are empty. "
                "Use a later release, or profile its server, whose metrics have the totals."
            )
            warnings.append(("old_release", message))
        return settings, warnings

    def options_for_memory(self, options: Mapping[str, Any]) -> dict[str, Any]:
        rules = releases.rules_for(self.release)
        asked = {
            name: value for name, value in super().options_for_memory(options).items() if value is not None
        }
        pool_is_given = "kv_cache_memory_bytes" in asked or "num_gpu_blocks_override" in asked
        extends = asked.setdefault("enable_extensible_kv_cache", rules.extends_pool and not pool_is_given)
        share = 1.0 if extends else rules.memory_share
        return {"gpu_memory_utilization": share, "cache_block_seq_len": rules.block_tokens} | asked

    def comparable(self, used: Mapping[str, Any]) -> dict[str, Any]:
        return super().comparable(used) | {
            PREFILL_STEP: used.get("max_num_batched_tokens"),
            OVERLAP: used.get("async_scheduling"),
            STAGES: used.get("pipeline_parallel_size"),
        }
