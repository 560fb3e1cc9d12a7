"""An OpenAI-compatible server, which the HTTP client measures."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from profile_generation.backends.backend import Advice, Backend, Warnings
from profile_generation.errors import UsageError
from profile_generation.settings.option import flag
from profile_generation.settings.server_setup import placeholders, sampling_of
from profile_generation.settings.settings import Settings, setting_name
from profile_generation.settings.values import key_name


def _at_start(**own: str) -> Advice:
    """A server's remedies are settings of its own command, and none of ours."""
    usual = dataclasses.asdict(Advice())
    del usual["short_prompts_first"], usual["report_queue"]  # These defaults are no settings.
    return Advice(**{name: f"{remedy} where the server starts" for name, remedy in (usual | own).items()})


SERVER_ADVICE = _at_start()
#: By the names of `client/server_info.py` and `monitor/server_names.py`.
RECOGNISED_ADVICE = {
    "vLLM": _at_start(
        more_cache="raise --gpu-memory-utilization or --tensor-parallel-size",
        more_requests="raise --max-num-seqs or the KV pool (--gpu-memory-utilization)",
        more_context="raise --max-model-len",
        prefix_caching="add --enable-prefix-caching",
        shorter_steps="lower --max-num-batched-tokens",
        short_prompts_first="to let short prompts pass, at a cost to the long ones, "
        "set --long-prefill-token-threshold to a few hundred",
        report_queue="add --enable-per-request-metrics",
    ),
    "SGLang": _at_start(
        more_cache="raise --mem-fraction-static or --tp-size",
        more_requests="raise --max-running-requests or the KV pool (--mem-fraction-static)",
        more_context="raise --context-length",
        prefix_caching="leave out --disable-radix-cache",
        shorter_steps="lower --chunked-prefill-size and add --enable-mixed-chunk",
    ),
    "lmdeploy": _at_start(
        more_cache="raise --cache-max-entry-count or --tp",
        more_requests="raise --max-batch-size or the KV pool (--cache-max-entry-count)",
        more_context="raise --session-len",
        prefix_caching="add --enable-prefix-caching",
        shorter_steps="lower --max-prefill-token-num",
    ),
    "llama.cpp": _at_start(
        more_cache="raise --ctx-size",
        more_requests="raise --parallel, and --ctx-size with it,",
        more_context="raise --ctx-size",
        prefix_caching="leave out --no-cache-prompt",
        shorter_steps="lower --batch-size",
    ),
    "Ollama": _at_start(
        more_requests="raise OLLAMA_NUM_PARALLEL", more_context="raise OLLAMA_CONTEXT_LENGTH"
    ),
}


class Server(Backend):
    name = "openai"
    options, loads_model, over_http = None, False, True
    advice = SERVER_ADVICE
    trace_refusal = "--torch-trace cannot see into a server. Leave it out, and use the server's own profiler."
    memory_rule = "a server sizes its own"

    def advice_for(self, engine_name: str | None) -> Advice:
        return RECOGNISED_ADVICE.get(engine_name or "", self.advice)

    def gpu_count(self, settings: Settings) -> int:
        return super().gpu_count(settings) if settings.server_cmd else 0

    def prepare(self, settings: Settings, varied: Mapping[str, Any]) -> tuple[Settings, Warnings]:
        """A server's engine is set up by its own command, so only what that command mentions can reach it."""
        mentioned = placeholders(settings)
        if settings.worker_prefix or (settings.python and "python" not in mentioned):
            raise UsageError(
                f"{'--worker-prefix' if settings.worker_prefix else '--python'} is for an engine that runs in "
                "a worker, not for a server. Leave it out, or write it into --server-cmd."
            )
        # With --parallel or --ray, --device cpu tells us to set no GPU aside.
        placed = settings.device == "cpu" and (settings.ray or settings.parallel > 1)
        ours = ("trust_remote_code", "device") if placed else ("trust_remote_code",)
        shown = {name: flag(name) for name in settings.engine_flags() if name not in ours}
        shown |= {key: f"--engine-option {key}" for key in settings.engine_option}
        shown |= {key: f"--vary {key}" for key in varied if key in settings.vary and not setting_name(key)}
        for name, spelled in shown.items():
            if key_name(name).rstrip("_") not in mentioned:
                put = f"Put {{{name.rstrip('_')}}} in --server-cmd"
                remedy = put if settings.server_cmd else "Set it where the server starts"
                raise UsageError(f"{spelled} has no effect on a server. {remedy}, or leave it out.")
        # --python only fills {python}, since the HTTP client needs our own packages.
        options = settings.engine_option | ({"python": settings.python} if settings.python else {})
        ignored = [("flag_ignored", message) for message in _unused_sampling(settings, varied)]
        return dataclasses.replace(settings, python=None, engine_option=options), ignored


def _unused_sampling(settings: Settings, varied: Mapping[str, Any]) -> Iterator[str]:
    """A flag that makes the server greedy leaves the other two without effect."""
    greedy = {"top_k": 1, "temperature": 0, "top_p": 1}
    if sampling_of(settings).get("temperature") != 0:
        return
    cause = "top_k" if settings.top_k == 1 and "top_k" in settings.given else "temperature"
    for name in sorted(settings.given & greedy.keys()):
        if cause not in varied and getattr(settings, name) != greedy[name]:
            problem = f"has no effect: {flag(cause)} {greedy[cause]} is greedy. Leave one out."
            if name in varied:
                raise UsageError(f"--vary {flag(name)[2:]} {problem}")
            yield f"{flag(name)} {problem}"
