"""vLLM's `AsyncLLM`, configured as `vllm serve` configures it. Its core runs in a child process."""

from __future__ import annotations

import dataclasses
import inspect
import os
from typing import Any, AsyncIterator, get_args

from profile_generation.protocol.failures import InputError, RequestError, describe
from profile_generation.worker.engines.keywords import as_keywords, changed_settings, renamed
from profile_generation.worker.engines.lmdeploy.environment import use_private_ray
from profile_generation.worker.engines.lmdeploy.releases import parse_release
from profile_generation.worker.engines.tokenizing import Tokenizing
from profile_generation.worker.engines.vllm import readings
from profile_generation.worker.engines.vllm.releases import KEYWORDS, Rules, rules_for
from profile_generation.worker.request import Request

_EXTENSION = f"{readings.__name__}.{readings.RankBytes.__name__}"


class VllmEngine(Tokenizing):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        device = options.pop("device", None)
        self._asked = as_keywords(options, KEYWORDS)
        _set_variables(self._asked)

        import vllm
        from vllm.sampling_params import RequestOutputKind
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        self._version, self._rules = vllm.__version__, rules_for(parse_release(vllm.__version__))
        self._sampling_params, self._kinds = vllm.SamplingParams, RequestOutputKind
        keywords = with_readings(self._asked, self._rules)
        self._config = server_config(model, keywords, device)
        self._has_extension = keywords.get("worker_extension_cls") == _EXTENSION
        self._steps = readings.Steps(self._config.parallel_config.data_parallel_size)
        self._fixed_memory: dict[str, float] = {}
        self._engine = AsyncLLM.from_vllm_config(
            self._config,
            usage_context=UsageContext.OPENAI_API_SERVER,
            stat_loggers=[self._steps.logger],
            disable_log_stats=bool(keywords.get("disable_log_stats")),
        )

    async def info(self) -> dict[str, Any]:
        """It also finishes the loading, since the tokenizer and the ranks' answers must be awaited."""
        config, tokenizer = self._config, None
        if not config.model_config.skip_tokenizer_init:
            tokenizer = self._engine.get_tokenizer()
            tokenizer = await tokenizer if inspect.isawaitable(tokenizer) else tokenizer
        self.use_tokenizer(tokenizer, config.model_config.get_vocab_size())
        ranks = await self._engine.collective_rpc("profile_generation_bytes") if self._has_extension else []
        self._fixed_memory = readings.fixed_memory(config, ranks)
        settings = {**self._asked, **readings.resolved_settings(config)}
        on_cpu = config.device_config.device_type == "cpu"
        return {
            "name": "vLLM",
            "version": self._version,
            "settings": {
                **renamed(settings, KEYWORDS),
                "gpu_count": 0 if on_cpu else readings.gpu_count(config),
            },
            "gpu_uuids": [] if on_cpu else None,
            "context_limit": config.model_config.max_model_len,
            "special_ids": self.special_ids,
            "warnings": changed_settings("vLLM", self._asked, settings),
        }

    def prepare(self, sessions: int) -> None:
        """Forget the plan before."""
        self._steps.take_load()
        self._steps.take_drafts()

    def memory(self) -> dict[str, float]:
        found = {**self._fixed_memory, **self._steps.take_load()}
        if "kv_used_fraction" in found and "kv_bytes_per_token" in found:
            usable_bytes = found["kv_capacity_tokens"] * found["kv_bytes_per_token"]
            found["kv_used_bytes"] = round(found["kv_used_fraction"] * usable_bytes)
        return found

    async def stream_infer(self, request: Request) -> AsyncIterator[list[int]]:
        # vLLM takes its greedy path only at a temperature of 0.
        sampling = {"top_k": request.top_k, "top_p": request.top_p, "temperature": request.temperature}
        params = self._sampling_params(
            **({"temperature": 0} if request.top_k == 1 else sampling),
            max_tokens=request.max_new_tokens,
            ignore_eos=True,
            **({"stop_token_ids": list(request.stop_ids)} if request.stop_ids else {}),
            detokenize=False,
            output_kind=self._kinds.DELTA if request.stream else self._kinds.FINAL_ONLY,
        )
        stream = self._engine.generate({"prompt_token_ids": request.prompt_ids}, params, str(request.id))
        output = None
        try:
            async for output in stream:
                yield output.outputs[0].token_ids  # several at once, if we were late to read them
        finally:
            await stream.aclose()  # which aborts a request that still runs
            if output is not None:
                self._report(request, output)
        if output is not None and (reason := output.outputs[0].finish_reason) not in ("length", "stop"):
            raise RequestError(str(reason), f"vLLM ended the request with the reason '{reason}'")

    def _report(self, request: Request, output: Any) -> None:
        request.report(cached_tokens=output.num_cached_tokens)
        if self._rules.times_requests and output.metrics and output.metrics.scheduled_ts:
            request.report(queue_ms=1e3 * (output.metrics.scheduled_ts - output.metrics.queued_ts))
            if output.metrics.first_token_ts:
                request.report(
                    prefill_time_ms=1e3 * (output.metrics.first_token_ts - output.metrics.scheduled_ts)
                )
        if self._rules.counts_preemptions and output.metrics:
            request.report(preemptions=output.metrics.num_preemptions)
        if not self._config.speculative_config:
            return
        if not self._rules.counts_request_drafts:
            # The steps' counts go to the next request that ends, so only their sum has a meaning.
            drafted, accepted = self._steps.take_drafts()
            request.report(draft_tokens=drafted, accepted_draft_tokens=accepted)
        elif own := output.outputs[0].spec_decode_metrics:
            accepted = sum(tokens * steps for tokens, steps in enumerate(own.histogram))
            request.report(draft_tokens=own.num_draft_tokens, accepted_draft_tokens=accepted)

    def close(self) -> None:
        self._engine.shutdown()


def _uses_ray(keywords: dict[str, Any]) -> bool:
    return "ray" in (keywords.get("distributed_executor_backend"), keywords.get("data_parallel_backend"))


def _set_variables(keywords: dict[str, Any]) -> None:
    """vLLM reads these as it is imported. The user's own stand."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # as `vllm serve` does
    os.environ.setdefault("VLLM_LOGGING_LEVEL", os.environ.get("PROFILE_GENERATION_LOG_LEVEL", "ERROR"))
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if _uses_ray(keywords):
        use_private_ray(os.environ)


def with_readings(keywords: dict[str, Any], rules: Rules) -> dict[str, Any]:
    """With the keywords that make vLLM report more. None of them changes how it schedules."""
    ours = {}
    if not _uses_ray(keywords):  # Ray's workers cannot import this package.
        ours["worker_extension_cls"] = _EXTENSION
    speculates = any(keywords.get(name) for name in ("speculative_config", "spec_method", "spec_model"))
    if speculates and rules.counts_request_drafts:
        ours["per_request_spec_decode_metrics"] = "summary"
    return {**ours, **keywords}


def server_config(model: str, keywords: dict[str, Any], device: str | None = None) -> Any:
    """The `VllmConfig` that the server would run with. Without the usage context, batches would be smaller."""
    from vllm import AsyncEngineArgs, __version__
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    types = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    for name, value in keywords.items():
        if name not in types:
            raise InputError(f"vLLM {__version__} has no EngineArgs.{name}. Leave that setting out.")
        # vLLM computes with some numbers before it checks them, and then names no setting.
        is_number = all(each in (int, float, type(None)) for each in get_args(types[name]) or [types[name]])
        if is_number and not (value is None or isinstance(value, (int, float))):
            raise InputError(f"--engine-option {name}: vLLM expects a plain number.")
    if not current_platform.device_type:
        raise InputError(
            f"vLLM {__version__} finds no hardware that it was built for. `profile-generation doctor` shows "
            "the GPUs; without one, use --backend transformers."
        )
    if device not in (None, current_platform.device_type):
        raise InputError(
            f"--device {device}: this vLLM runs on {current_platform.device_type}, which its build decides. "
            "Leave the flag out, or give --python an interpreter with another build."
        )
    try:
        return AsyncEngineArgs(model=model, **keywords).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except (AssertionError, NotImplementedError, OSError, TypeError, ValueError) as error:
        reason = " ".join(describe(error).split(" [type=")[0].split())
        raise InputError(f"vLLM {__version__} refuses the model or its settings: {reason}") from error
