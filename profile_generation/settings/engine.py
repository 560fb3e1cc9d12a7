"""Flags that choose and configure the engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from profile_generation.settings.grid import MAX_SESSIONS
from profile_generation.settings.option import option
from profile_generation.settings.values import (
    choice,
    integer,
    number,
    pairs,
    path,
    positive,
    scalar,
    switch,
    text,
)

_QUANT_POLICIES = {"fp8": 16, "fp8_e5m2": 17, "turbo_quant": 42}


def _quant_policy(raw: object) -> int:
    name = choice("0", "4", "8", "fp8", "16", "fp8_e5m2", "17", "turbo_quant", "42")(raw)
    return _QUANT_POLICIES.get(name) or int(name)


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    backend: str = option(
        "auto",
        text,
        "the engine to load: {backends} or module:Class; auto is turbomind with lmdeploy and a GPU, else transformers",
        "NAME",
    )
    python: str | None = option(None, path, "the interpreter that has the engine", "PATH")
    engine_option: dict[str, Any] = option(
        {},
        pairs(scalar),
        "any other engine setting, typed as YAML; repeatable",
        "KEY=VALUE",
        shape="repeated",
    )
    worker_prefix: str | None = option(
        None, text, "a command to run the worker under, such as 'nsys profile'", "CMD"
    )
    torch_trace: bool = option(
        False,
        switch,
        "also save a torch profiler trace, from an unmeasured worker",
        commands=("sweep", "throughput"),
        affects_results=False,
    )


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The engines' own settings. Only those that the user set reach the engine."""

    tp: int = option(1, integer(), "tensor parallelism", "N")
    dp: int = option(1, integer(), "data parallelism", "N")
    cp: int = option(1, integer(), "context parallelism", "N")
    ep: int = option(1, integer(), "expert parallelism", "N")
    session_len: int = option(
        2048, integer(), "the engine's context (default: its own, or what fits the longest point)", "N"
    )
    max_batch_size: int | None = option(
        None,
        integer(1, MAX_SESSIONS),
        "requests that the engine runs at once (default: its own limit, or the highest concurrency)",
        "N",
    )
    cache_max_entry_count: float = option(0.8, positive, "share of free GPU memory for the KV cache", "SHARE")
    cache_block_seq_len: int = option(64, integer(), "tokens in a KV cache block", "N")
    enable_prefix_caching: bool = option(False, switch, "let requests share cached prefixes")
    quant_policy: int = option(
        0, _quant_policy, "KV cache quantization: 0, 4, 8, fp8, fp8_e5m2 or turbo_quant", "POLICY"
    )
    model_format: str | None = option(
        None,
        choice("hf", "llama", "awq", "gptq", "fp8", "mxfp4", "compressed-tensors"),
        "hf, llama, awq, gptq, fp8, mxfp4 or compressed-tensors (default: detected)",
        "FORMAT",
    )
    dtype: str = option(
        "auto", choice("auto", "float16", "bfloat16", "float32"), "auto, float16, bfloat16 or float32", "TYPE"
    )
    device: str | None = option(
        None,
        choice("cuda", "cpu", "ascend", "maca", "camb"),
        "cuda, cpu, ascend, maca or camb (default: cuda if present)",
        "KIND",
    )
    rope_scaling_factor: float = option(0.0, number(), "TurboMind's RoPE scaling", "F")
    eager_mode: bool = option(False, switch, "no CUDA graphs")
    communicator: str = option(
        "nccl", choice("nccl", "native", "cuda-ipc"), "nccl, native or cuda-ipc, for turbomind", "NAME"
    )
    num_tokens_per_iter: int = option(0, integer(0), "TurboMind's tokens in a forward pass", "N")
    max_prefill_iters: int = option(1, integer(), "TurboMind's forward passes for one prefill", "N")
    async_: int = option(1, integer(0, 1), "TurboMind's asynchronous execution", "0|1")
    distributed_executor_backend: str | None = option(
        None, choice("uni", "mp", "ray"), "uni, mp or ray, for pytorch and vllm", "NAME"
    )
    speculative_algorithm: str | None = option(None, text, "speculative decoding, such as eagle3", "NAME")
    speculative_draft_model: str | None = option(None, path, "the draft model", "MODEL")
    speculative_num_draft_tokens: int = option(1, integer(), "draft tokens a step", "N")
    speculative_dflash_block_size: int | None = option(None, integer(), "dflash's block size", "N")
    dllm_block_length: int | None = option(None, integer(), "a diffusion LLM's block length", "N")
    dllm_denoising_steps: int | None = option(None, integer(), "a diffusion LLM's denoising steps", "N")
    dllm_unmasking_strategy: str = option(
        "low_confidence_dynamic",
        choice("low_confidence_dynamic", "low_confidence_static", "sequential"),
        "a diffusion LLM's order of unmasking",
        "NAME",
    )
    dllm_confidence_threshold: float = option(
        0.85, number(0, 1), "a diffusion LLM's confidence threshold", "P"
    )
    trust_remote_code: bool = option(False, switch, "let the model's own Python code run")
