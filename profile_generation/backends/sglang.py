"""SGLang's `Engine`. Its flags are beside the worker's engine."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from profile_generation.backends.backend import OVERLAP, PREFILL_STEP, STAGES, Advice, Warnings
from profile_generation.backends.keyword_engine import KeywordEngine, KeywordEngineMemory
from profile_generation.backends.memory import Room
from profile_generation.checkpoint.footprint import Layout
from profile_generation.errors import UsageError
from profile_generation.settings.settings import Settings
from profile_generation.worker.engines.sglang import releases

_SHARE = "--engine-option mem_fraction_static"
_OWN_OPTIONS = {
    "cache_max_entry_count": "mem_fraction_static=SHARE, a share of the GPU for the weights and the KV pool together",
    "quant_policy": "kv_cache_dtype=NAME, whose other formats are not lmdeploy's",
    "cp": "attn_cp_size=N or dcp_size=N, which divide the GPUs of --tp",
    "ep": "ep_size=N, which divides the GPUs of --tp",
    "device": "device=NAME, such as npu",
    "model_format": "quantization=NAME",
    "rope_scaling_factor": "json_model_override_args={...}, with the RoPE entry of the model's config",
    "num_tokens_per_iter": "chunked_prefill_size=N",
    "async_": "disable_overlap_schedule=true|false",
}
_RESERVED = {
    "model_path": "the model is the command's MODEL",
    "incremental_streaming_output": "the profiler reads each output as new tokens, and sets this itself",
    "allow_auto_truncate": "SGLang would cut prompts short, and the rows would name lengths that never ran",
}
_DRAFT_TOKENS = "speculative_num_draft_tokens"
#: Algorithms that run a draft model for a number of steps, over a tree that can be narrowed to one chain.
_STEPPED = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
#: By a GPU's MiB, below: the tokens of a prefill, its graphs, and the largest decode graph below tp 4 and from it on.
_SIZES = (
    (20 * 1024, 2048, 42, 8, 8),
    (60 * 1024, 4096, 50, 128, 160),
    (160 * 1024, 8192, 58, 256, 512),
    (math.inf, 16384, 74, 512, 512),
)
#: The requests that it runs at once by default, if its pool holds them; and with speculative decoding.
_BATCH_SIZE, _DRAFTING_BATCH_SIZE = 2048, 48


class _Memory(KeywordEngineMemory):
    def __init__(self, model: str, options: Mapping[str, Any], layout: Layout, room: Room | None) -> None:
        super().__init__(model, options, layout, room)
        self._asked_batch = self.number("max_batch_size", 0)
        self.options["max_batch_size"] = self._asked_batch or _BATCH_SIZE

    @property
    def _has_two_pools(self) -> bool:
        shape = self.held.checkpoint.shape
        return bool(self.state_bytes or (shape and len({each.window for each in shape.attentions}) > 1))

    @property
    def rule_note(self) -> str | None:
        if self._has_two_pools:
            return (
                "SGLang divides this model's cache among several pools, and we have no rule for their sizes."
            )
        if self.room is None:
            return None
        return f"SGLang takes {self._share():.1%} of the free memory for the weights and the KV pool."

    def _share(self) -> float:
        """Unless it is given, `mem_fraction_static` leaves room for activations and CUDA graphs."""
        assert self.room is not None
        total_mib, tp = self.room.total_bytes / 2**20, self.held.tp
        _, prefill_tokens, graphs, *batches = next(row for row in _SIZES if total_mib < row[0])
        reserved_mib = 512 + 1.5 * max(self.number("chunked_prefill_size", prefill_tokens), 2048) + 128 * tp
        if not self.options.get("eager_mode"):
            reserved_mib += 8 * graphs + 2 * (self._asked_batch or batches[tp >= 4])
        if total_mib > 60 * 1024:
            reserved_mib = max(reserved_mib, 10 * 1024)
        return self.number("mem_fraction_static", round(1 - reserved_mib / total_mib, 3))

    def pool_tokens(self, free_bytes: float) -> int | None:
        tokens = super().pool_tokens(free_bytes)
        return None if tokens and self._has_two_pools else tokens

    def pool_by_rule(self, free_bytes: float, token_bytes: float) -> int:
        assert self.room is not None
        pool_bytes = max(0, free_bytes - (1 - self._share()) * self.room.free_bytes)
        tokens = min(pool_bytes / token_bytes, self.number("max_total_tokens", math.inf))
        return self.block_tokens * int(tokens / self.block_tokens)


class Sglang(KeywordEngine):
    name, label, config_class = "sglang", "SGLang", "ServerArgs"
    target = "sglang.engine:SglangEngine"
    packages = ("sglang",)
    oldest, newest, keywords = releases.OLDEST, releases.NEWEST, releases.KEYWORDS
    other_flags = (_DRAFT_TOKENS,)
    own_options, reserved = _OWN_OPTIONS, _RESERVED
    gpu_factors = ("tp_size", "dp_size", "pp_size")
    unpredictable = ("pp_size", "attn_dp_size", "attn_cp_size", "dcp_size", "quantization", "cpu_offload_gb")
    advice = Advice(
        less_memory=f"give a smaller {_SHARE} or a higher --tp",
        more_cache=f"enlarge the cache ({_SHARE} or max_total_tokens, --quant-policy fp8, --tp)",
        more_requests=f"raise --max-batch-size or the KV pool ({_SHARE} or max_total_tokens)",
        more_context=f"raise --session-len and the KV pool ({_SHARE} or max_total_tokens)",
        prefix_caching="add --enable-prefix-caching",
        shorter_steps="lower --engine-option chunked_prefill_size, with enable_mixed_chunk=true",
    )
    layout = Layout(
        narrows_float32=True,
        frees_windows="never",
        packs_index=True,
        heeds_fp8_cache=True,
        hub_switches=("SGLANG_USE_MODELSCOPE",),
    )
    memory_rule = _Memory
    server_command = "{python} -m sglang.launch_server --model-path {model} --host 127.0.0.1 --port {port}"

    def prepare(self, settings: Settings, varied: Mapping[str, Any]) -> tuple[Settings, Warnings]:
        settings, warnings = super().prepare(settings, varied)
        return _with_own_draft_options(settings) if _DRAFT_TOKENS in settings.given else settings, warnings

    def options_for_memory(self, options: Mapping[str, Any]) -> dict[str, Any]:
        found = {"cache_block_seq_len": 1} | super().options_for_memory(options)
        if str(found.get("speculative_algorithm")).upper() == "NEXTN":
            found["speculative_algorithm"] = "mtp"  # the model's own draft layers
        if found.get("speculative_algorithm"):
            found.setdefault("max_batch_size", _DRAFTING_BATCH_SIZE)
        return found

    def comparable(self, used: Mapping[str, Any]) -> dict[str, Any]:
        return super().comparable(used) | {
            PREFILL_STEP: used.get("chunked_prefill_size"),
            OVERLAP: not used.get("disable_overlap_schedule"),
            STAGES: used.get("pp_size"),
        }


def _with_own_draft_options(settings: Settings) -> Settings:
    """Our flag counts the drafted tokens of one chain. SGLang's option of that name adds the token before them."""
    tokens = settings.speculative_num_draft_tokens
    own = {_DRAFT_TOKENS: tokens + 1}
    if str(settings.asked_options()["speculative_algorithm"]).upper() in _STEPPED:
        own |= {"speculative_num_steps": tokens, "speculative_eagle_topk": 1}
    for name in sorted(own.keys() & settings.engine_option.keys()):
        raise UsageError(
            f"--speculative-num-draft-tokens drafts one chain, and so sets {name}. For a tree, leave the flag out "
            f"and give {', '.join(own)} by --engine-option."
        )
    given = settings.given - {_DRAFT_TOKENS}
    return dataclasses.replace(settings, engine_option=settings.engine_option | own, given=given)
