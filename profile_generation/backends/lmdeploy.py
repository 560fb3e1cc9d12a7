"""lmdeploy's two engines, TurboMind and PyTorch. Their release tables are beside the worker's engine."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from profile_generation.backends.backend import (
    OVERLAP,
    PREFILL_STEP,
    STAGES,
    Advice,
    Backend,
    NotInstalled,
    Warnings,
    option_count,
)
from profile_generation.backends.interpreter import Interpreter
from profile_generation.backends.memory import Prediction, Room
from profile_generation.checkpoint.footprint import Layout
from profile_generation.errors import UsageError
from profile_generation.settings.option import flag as spelled
from profile_generation.settings.settings import Settings
from profile_generation.worker.engines.lmdeploy import flags, releases
from profile_generation.worker.engines.lmdeploy.defaults import PREFILL_TOKENS
from profile_generation.worker.engines.lmdeploy.releases import release_name
from profile_generation.worker.engines.options import AT_LEAST

_NEWEST = release_name(releases.NEWEST)
_CACHE_SHARE = 0.8
#: lmdeploy's batch size on a GPU whose name it does not know, and the least on any.
_BATCH_SIZE = 128
_LAYOUT = Layout(
    narrows_float32=True,
    float32_state_switch="LMDEPLOY_FP32_MAMBA_SSM_DTYPE",
    packs_index=True,
    hub_switches=("LMDEPLOY_USE_MODELSCOPE", "LMDEPLOY_USE_OPENMIND_HUB"),
)


class _Lmdeploy(Backend):
    """One release of an engine. Until an interpreter has been asked, the newest stands in for it."""

    packages, needs_gpu = ("lmdeploy",), True
    advice = Advice(
        less_memory="give a smaller --cache-max-entry-count or a higher --tp",
        more_cache="enlarge the cache (--cache-max-entry-count, --quant-policy, --tp)",
        more_requests="raise --max-batch-size or the KV pool (--cache-max-entry-count)",
        more_context="raise --session-len",
        prefix_caching="add --enable-prefix-caching",
        shorter_steps="lower --engine-option max_prefill_token_num",
    )

    def __init__(self, version: str = _NEWEST, config_fields: Mapping[str, list[str]] | None = None) -> None:
        self.version, self.release = version, releases.parse_release(version)
        self.rules = releases.rules_for(self.name, self.release)
        #: By config class. Empty where the release's source is not at hand; the worker then checks options.
        self.config_fields = config_fields or {}
        self.options = self.config_fields.get(flags.CONFIG_CLASSES[self.name])
        self.target = f"lmdeploy.engine:{self.name}"
        if self.release >= (0, 6, 0):  # Earlier servers do not serve a model under its own name.
            self.server_command = (
                f"{{python}} -m lmdeploy serve api_server {{model}} --backend {self.name} "
                "--server-name 127.0.0.1 --server-port {port}"
            )

    @property
    def title(self) -> str:
        return f"--backend {self.name} in lmdeploy {self.version}"

    @property
    def options_title(self) -> str:
        return f"{flags.CONFIG_CLASSES[self.name]} in lmdeploy {self.version}"

    def installed_in(self, interpreter: Interpreter, settings: Settings, subject: str) -> Backend:
        if (version := interpreter.packages.get("lmdeploy")) is None:
            raise NotInstalled(
                f"{subject} needs lmdeploy, which is not installed in {interpreter.executable}. "
                "Give --python an interpreter that has it, or install it.",
                f"{interpreter.pip} install lmdeploy",
            )
        if releases.parse_release(version) < releases.OLDEST:
            raise UsageError(
                f"lmdeploy {version} is older than {release_name(releases.OLDEST)}, the first release "
                "with engine configs. Upgrade it, or give --python an interpreter with a newer one."
            )
        return type(self)(version, interpreter.config_fields)

    def offer(self, flag: str, value: object) -> str | None:
        span = flags.spans_of(flag, value).get(self.name)
        return f"--backend {self.name} {span.limits}".strip() if span else None

    def acts_on(self, flag: str, value: object) -> bool:
        span = flags.spans_of(flag, value).get(self.name)
        config, field = flags.field_of(self.name, flag)
        has_field = not self.config_fields or field in self.config_fields.get(config, ())
        return bool(span and span.holds(self.release) and has_field)

    def does_anyway(self, flag: str, value: object) -> bool:
        return (flag, value) == ("device", "cuda") or super().does_anyway(flag, value)

    def upstream_had(self, flag: str, value: object, chosen_by_user: bool) -> bool:
        """The script of a release had a flag only if one of its engines did."""
        return any(span.since <= self.release for span in flags.spans_of(flag, value).values())

    def option_for(self, flag: str) -> str:
        return flags.field_of(self.name, flag)[1]

    def prepare(self, settings: Settings, varied: Mapping[str, Any]) -> tuple[Settings, Warnings]:
        for count in (super().gpu_count, self.gpu_count):
            count(settings)  # It refuses a tp or the like that is no number, before anything loads.
        # With --ray the nodes may hold another release than the one assumed here, and their workers check.
        if not settings.ray and (refusal := flags.refusal(self.name, self.release, settings.asked_options())):
            raise UsageError(refusal)
        warnings = []
        if self.release > releases.NEWEST:
            message = (
                f"lmdeploy {self.version} is newer than {_NEWEST}, the newest release that this version knows, "
                f"and is driven like {_NEWEST}. If requests fail, give --python an interpreter with that release."
            )
            warnings.append(("unknown_release", message))
        if delay_ms := self.rules.delivery_delay_ms:
            message = (
                f"lmdeploy {self.version} waits {delay_ms} ms before it delivers a step's tokens, so shorter "
                "token latencies cannot be seen. Use a later release for those."
            )
            warnings.append(("delayed_delivery", message))
        return settings, warnings

    def sized_options(self, settings: Settings, sessions: int, context_tokens: int) -> dict[str, Any]:
        """Both sizes decide how a step is scheduled, so they stay the engine's own where those suffice."""
        needed = {"max_batch_size": sessions, "session_len": context_tokens}
        # lmdeploy's own throughput script sets the batch size to the concurrency.
        fixed = {"max_batch_size": sessions} if settings.command == "throughput" else {}
        return fixed | {AT_LEAST: needed}


class _Memory(Prediction):
    def __init__(self, model: str, options: Mapping[str, Any], layout: Layout, room: Room | None) -> None:
        batch_size = max(_BATCH_SIZE, options.get(AT_LEAST, {}).get("max_batch_size", 0))
        super().__init__(model, {"max_batch_size": batch_size, **options}, layout, room)


class _TurboMindMemory(_Memory):
    window_note = "TurboMind keeps the tokens that fall out of a sliding window."

    def pool_by_rule(self, free_bytes: float, token_bytes: float) -> int:
        share = self.options.get("cache_max_entry_count", _CACHE_SHARE)
        blocks = share if share >= 1 else share * free_bytes / token_bytes / self.block_tokens
        return self.block_tokens * int(blocks)


class TurboMind(_Lmdeploy):
    name = "turbomind"
    trace_refusal = (
        "--torch-trace: TurboMind runs no torch operators, so its trace would be empty. Use --backend "
        "pytorch, or see TurboMind's kernels with --worker-prefix 'nsys profile -o trace'."
    )
    layout = dataclasses.replace(_LAYOUT, copies_tied_head=True, frees_windows="never")
    memory_rule = _TurboMindMemory

    def comparable(self, used: Mapping[str, Any]) -> dict[str, Any]:
        overlaps = bool(used["async_"]) if "async_" in used else None
        return {PREFILL_STEP: used.get("max_prefill_token_num"), OVERLAP: overlaps, STAGES: 1}

    def gpu_count(self, settings: Settings) -> int:
        if (devices := settings.engine_option.get("devices")) is not None:
            if not (isinstance(devices, list) and devices):
                raise UsageError(f"--engine-option devices: expected a list such as [0,1], not '{devices}'.")
            return len(devices)
        named = settings.engine_option.get("device_num") is not None
        return option_count(settings, "device_num") if named else super().gpu_count(settings)

    def sized_options(self, settings: Settings, sessions: int, context_tokens: int) -> dict[str, Any]:
        if settings.command == "throughput":
            sessions = -(-sessions // option_count(settings, "dp"))  # its batch size is for each rank
        return super().sized_options(settings, sessions, context_tokens)


class _PytorchMemory(_Memory):
    @property
    def block_tokens(self) -> int:
        """It shrinks the blocks of wide latent heads, except under FlashMLA, which we cannot know."""
        shape, block = self.held.checkpoint.shape, super().block_tokens
        wide = shape and any(each.latent and each.key_dim >= 512 for each in shape.attentions)
        return min(block, 32) if wide else block

    @property
    def obstacle(self) -> str | None:
        return self.uneven_heads or super().obstacle

    def pool_by_rule(self, free_bytes: float, token_bytes: float) -> int:
        """It first sets room aside for logits, and halves its prefill until 16 blocks are left."""
        assert self.held.checkpoint.shape is not None
        if asked := self.options.get("num_gpu_blocks"):
            return self.block_tokens * int(asked)
        share = self.options.get("cache_max_entry_count", _CACHE_SHARE)
        prefill_tokens = int(self.options.get("max_prefill_token_num", PREFILL_TOKENS))
        while prefill_tokens > 0:
            rows = prefill_tokens + 2 * self.options["max_batch_size"]
            left_bytes = free_bytes - rows * self.held.checkpoint.shape.vocab * 2
            if (blocks := int(share * left_bytes / (token_bytes * self.block_tokens))) >= 16:
                return self.block_tokens * blocks
            prefill_tokens //= 2
        return 0


class Pytorch(_Lmdeploy):
    name = "pytorch"
    # One block table serves all its layers.
    layout = dataclasses.replace(
        _LAYOUT, splits_tables=False, frees_windows="if all alike", state_in_pool=False
    )
    memory_rule = _PytorchMemory

    def gpu_count(self, settings: Settings) -> int:
        return max(option_count(settings, "tp"), option_count(settings, "ep"))  # dp divides these among ranks

    def comparable(self, used: Mapping[str, Any]) -> dict[str, Any]:
        own = {**used, **(used.get("speculative") or {})}
        renamed = (name for name in flags.FLAGS if self.option_for(name) != name)
        found = {name: own.get(self.option_for(name)) for name in renamed}
        return found | {PREFILL_STEP: used.get("max_prefill_token_num"), STAGES: 1}

    def objection(self, settings: Settings, flag: str) -> str | None:
        """lmdeploy refuses a lone rank itself, but only after it has started Ray, and again for every point."""
        several = flag == "dp" and option_count(settings, "dp") > 1 and self.gpu_count(settings) > 1
        if not several or "LMDEPLOY_DP_MASTER_ADDR" in os.environ:
            return None
        return (
            "--dp above 1 makes the PyTorch engine one rank of several, which cannot start without the others "
            "and LMDEPLOY_DP_MASTER_ADDR. All ranks are started by --backend turbomind or a --server-cmd."
        )

    def prepare(self, settings: Settings, varied: Mapping[str, Any]) -> tuple[Settings, Warnings]:
        settings, warnings = super().prepare(settings, varied)
        options = settings.asked_options()
        for name in options:
            if name.startswith("speculative_") and "speculative_algorithm" not in options:
                raise UsageError(f"{spelled(name)} has no effect without --speculative-algorithm. Add that.")
        block = options.get("speculative_dflash_block_size")
        if block and options.get("speculative_num_draft_tokens", block - 1) != block - 1:
            raise UsageError(
                f"--speculative-dflash-block-size {block} means {block - 1} draft tokens, and overrides "
                "--speculative-num-draft-tokens. Leave one out."
            )
        if options.get("thread_safe"):
            raise UsageError(
                "--engine-option thread_safe: the PyTorch engine runs on one event loop here, which this "
                "would block. Leave it out."
            )
        if settings.torch_trace:
            self._check_trace(settings)
        if options.get("dp", 1) != 1:
            message = (
                "one PyTorch engine is a single data-parallel rank: lmdeploy resets --dp without --tp or --ep, and "
                "otherwise waits for the other ranks. To measure them all, use --backend turbomind or --server-cmd."
            )
            warnings.append(("single_dp_rank", message))
        return settings, warnings

    def _check_trace(self, settings: Settings) -> None:
        if option_count(settings, "dp") > 1:
            raise UsageError(
                "--torch-trace: lmdeploy writes no trace at shutdown with --dp above 1. Leave one out."
            )
        elsewhere = self.gpu_count(settings) > 1 or settings.distributed_executor_backend in ("mp", "ray")
        if elsewhere and not self.rules.profiler_hooks:
            since = release_name(releases.first_release_with(self.name, "profiler_hooks"))
            raise UsageError(
                f"--torch-trace: the ranks run in other processes, and lmdeploy {self.version} has no hook to "
                f"trace them. Trace with --tp 1, or use lmdeploy {since} or later."
            )
