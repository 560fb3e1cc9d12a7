"""From the user's options to a transformers model and its continuous-batching manager."""

from __future__ import annotations

import importlib
import logging
import os
import re
from typing import Any

from profile_generation.protocol.failures import InputError
from profile_generation.system.cgroup import free_host_bytes
from profile_generation.worker.engines.options import (
    BATCHING_OPTIONS,
    transformers_batch_tokens,
    transformers_block_refusal,
    transformers_block_tokens,
    transformers_pool_tokens,
)

OLDEST_RELEASE = (5, 27)
_INSTALL = "pip install 'transformers>=5.27,<6' torch"
_TYPES = {**BATCHING_OPTIONS, "attn_implementation": str, "torch_threads": int}
_TYPE_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a name"}
_LEAST = {"num_blocks": 1, "max_batch_tokens": 1, "torch_threads": 1}


def check_options(options: dict[str, Any]) -> None:
    """Refuse what transformers would ignore, or trip over only after the weights are loaded."""
    for name, kind in _TYPES.items():
        value, least = options.get(name), _LEAST.get(name, 0)
        if value is None:
            continue
        expected = _TYPE_WORDS[kind] + (f" of at least {least}" if kind in (int, float) else "")
        if type(value) not in ((int, float) if kind is float else (kind,)) or (
            kind is not str and value < least
        ):
            raise InputError(f"--engine-option {name}: expected {expected}, got '{value}'.")
    rules = {
        "--engine-option scheduler_type: expected fifo or prefill_first.": (
            options.get("scheduler_type", "fifo") in ("fifo", "prefill_first")
        ),
        "--engine-option safety_margin: expected a share from 0 to 1.": options.get("safety_margin", 0) <= 1,
        "--cache-block-seq-len: transformers needs at least 4.": options.get("cache_block_seq_len", 4) >= 4,
        "--cache-max-entry-count: transformers takes a share of free memory, below 1. "
        "For a number of blocks, use --engine-option num_blocks=N.": options.get("cache_max_entry_count", 0)
        < 1,
        "--cache-max-entry-count and --engine-option num_blocks both size the KV pool. Leave one out.": (
            "cache_max_entry_count" not in options or "num_blocks" not in options
        ),
        "--eager-mode and --engine-option use_cuda_graph=true contradict each other. Leave one out.": not (
            options.get("eager_mode") and options.get("use_cuda_graph")
        ),
        "--engine-option max_batch_tokens must be at least --max-batch-size.": (
            transformers_batch_tokens(options) >= options["max_batch_size"]
        ),
        "--device: transformers runs on cpu or cuda. For other devices, use --backend pytorch.": (
            options.get("device", "cpu") in ("cpu", "cuda")
        ),
    }
    for message, holds in rules.items():
        if not holds:
            raise InputError(message)


def import_libraries() -> tuple[Any, Any]:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise InputError(f"--backend transformers cannot start ({error}). Run: {_INSTALL}") from error
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < OLDEST_RELEASE:
        raise InputError(
            f"transformers {transformers.__version__} is too old for this backend. Run: {_INSTALL}"
        )
    level = os.environ.get("PROFILE_GENERATION_LOG_LEVEL", "ERROR")
    transformers.logging.set_verbosity(getattr(logging, level))
    return torch, transformers


def choose_device(torch: Any, options: dict[str, Any]) -> str:
    device: str = options.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"--device cuda: torch {torch.__version__} sees no GPU. "
            "Use --device cpu, or see what is missing with: profile-generation doctor"
        )
    if device == "cpu" and options.get("use_cuda_graph"):
        raise InputError("--engine-option use_cuda_graph=true needs a GPU. Leave it out on the CPU.")
    return device


def _source(options: dict[str, Any]) -> dict[str, Any]:
    # Given as False, never left out: otherwise transformers asks on the terminal.
    source = {"trust_remote_code": bool(options.get("trust_remote_code"))}
    return {**source, "revision": str(options["revision"])} if "revision" in options else source


def load_model(transformers: Any, name: str, options: dict[str, Any]) -> Any:
    dtype = options.get("dtype", "auto")
    if dtype == "auto" and options["device"] == "cpu":
        dtype = "float32"  # most CPUs emulate half precision, several times slower
    attention = {key: options[key] for key in ("attn_implementation",) if key in options}
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, **attention, **_source(options)
        )
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"'{name}' runs Python code of its own. If you trust it, add --trust-remote-code."
            ) from error
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:400]
        raise InputError(
            f"transformers cannot load '{name}': {cause}\nMODEL must be the folder or hub name of a causal "
            "language model; a private one needs HF_TOKEN."
        ) from error
    return model.to(options["device"])


def load_tokenizer(transformers: Any, name: str, options: dict[str, Any]) -> Any:
    """None where the model has none: synthetic prompts need no tokenizer."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **_source(options))
    except Exception:
        logging.getLogger(__name__).warning("The model's tokenizer did not load.", exc_info=True)
        return None
    # Without files, some classes make a tokenizer that knows only their special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def make_manager(torch: Any, transformers: Any, model: Any, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """The manager, warmed up but not started, and the failures that its warm-up passed over."""
    on_gpu = options["device"] == "cuda"
    batching = {
        "page_size": transformers_block_tokens(options),
        "max_requests_per_batch": options["max_batch_size"],
        "max_batch_tokens": transformers_batch_tokens(options),
        "allow_block_sharing": bool(options.get("enable_prefix_caching")),
        "auto_switch_to_flash": on_gpu and "attn_implementation" not in options,
        "use_cuda_graph": False if options.get("eager_mode") else None,
        **{name: options[name] for name in BATCHING_OPTIONS if name in options},
    }
    sampling = {name: options[name] for name in ("top_k", "top_p", "temperature") if name in options}
    greedy = sampling.get("top_k", 1) == 1 or sampling.get("temperature") == 0
    utils = importlib.import_module("transformers.generation.continuous_batching.utils")
    try:
        manager = model.init_continuous_batching(
            generation_config=transformers.GenerationConfig(
                eos_token_id=-1, do_sample=not greedy, **({} if greedy else sampling)
            ),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**batching),
            # As in its server. Otherwise one request beyond 32 blocks takes the batch off the fast decode path.
            workload_hints=utils.WorkloadHints(max_prompt_length=options["session_len"]),
        )
        free_bytes = torch.cuda.mem_get_info()[0] if on_gpu else free_host_bytes()
        _size_cache(manager.continuous_batching_config, model, options, free_bytes)
        return manager, _warm_up(manager, utils.logger)
    except InputError:
        raise
    except (ValueError, KeyError, AttributeError, NotImplementedError) as error:
        raise InputError(
            f"transformers' continuous batching cannot run this {type(model).__name__} with these settings "
            f"({type(error).__name__}: {error}). Try another --backend."
        ) from error


def _size_cache(config: Any, model: Any, options: dict[str, Any], free_bytes: int) -> None:
    """The sizes depend on the attention, which is known only once the manager has chosen it."""
    options = {
        **options,
        "attn_implementation": model.config._attn_implementation,
        "max_blocks_per_request": config.max_blocks_per_request,
    }
    if refusal := transformers_block_refusal(options):
        raise InputError(refusal)
    token_bytes = _kv_bytes_per_token(model)
    pool_tokens = transformers_pool_tokens(options, token_bytes, free_bytes)
    if not pool_tokens or pool_tokens * (token_bytes or 0) > free_bytes:
        raise MemoryError(
            f"out of memory: the weights leave {free_bytes / 2**30:.2f} GiB, and a KV pool of "
            f"{max(pool_tokens, config.page_size):,} tokens does not fit in its share of that"
        )
    config.num_blocks = pool_tokens // config.page_size
    config.max_batch_tokens = transformers_batch_tokens(options)


def _warm_up(manager: Any, logger: logging.Logger) -> list[str]:
    """transformers only logs a warm-up pass that fails, and below the level that we usually show."""
    failures, level = [], logger.level

    def note(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("Failed to warm up"):
            failures.append(record.getMessage().splitlines()[0])
        return True

    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.addFilter(note)
    try:
        manager.warmup()
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)
    return failures


def _kv_bytes_per_token(model: Any) -> int | None:
    """What a token adds while it lies within every window. Layers may differ in their heads."""
    config = model.config.get_text_config()
    try:
        elements = 0
        for layer in config.per_layer_config:
            if getattr(layer, "kv_lora_rank", None):
                elements += layer.kv_lora_rank + layer.qk_rope_head_dim
            else:
                heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
                width = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
                elements += 2 * heads * width
        return int(elements * model.dtype.itemsize)
    except AttributeError:
        return None
