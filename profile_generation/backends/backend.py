"""`Backend`: what the parent knows about one value of `--backend`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from profile_generation.backends.interpreter import Interpreter
from profile_generation.backends.memory import Prediction, block_tokens
from profile_generation.checkpoint.footprint import Layout
from profile_generation.errors import UsageError
from profile_generation.settings.settings import Settings
from profile_generation.settings.values import integer

Warnings = list[tuple[str, str]]
#: What `compare` calls settings that engines share, and for which we have no flag.
PREFILL_STEP, OVERLAP, STAGES = "prefill tokens a step", "scheduling overlaps the step", "pipeline stages"


class NotInstalled(UsageError):
    """The worker's environment lacks something, which `command` would install."""

    def __init__(self, problem: str, command: str | None = None) -> None:
        super().__init__(f"{problem} Run: {command}" if command else problem)
        self.problem, self.command = problem, command


@dataclass(frozen=True)
class Advice:
    """Remedies, as clauses. The defaults name no flag, so they hold for any engine."""

    less_memory: str = "give the engine a smaller KV cache or more GPUs"
    more_cache: str = "enlarge the engine's KV cache"
    more_requests: str = "raise the engine's batch limit or KV pool"
    more_context: str = "raise the engine's context"
    prefix_caching: str = "turn the engine's prefix caching on"
    #: Against stalls while others' prompts are prefilled, and against short prompts' waiting behind long ones.
    shorter_steps: str = "lower the prompt tokens that the engine takes in a step"
    short_prompts_first: str = "serve long prompts from a replica of their own"
    #: Empty where no setting makes it report each request's wait in its queue.
    report_queue: str = ""

    @property
    def out_of_memory(self) -> str:
        return f"Try a lower concurrency or shorter lengths, or {self.less_memory}."


class Backend:
    """An engine, a server or a plug-in, as the parent sees it. A subclass overrides what differs."""

    name: str
    #: The worker builds the engine from this `module:attribute` of `worker/engines/`.
    target = ""
    #: The distributions that the worker needs, which `doctor` lists.
    packages: tuple[str, ...] = ()
    #: Modules that `installed_in` wants looked for.
    modules: tuple[str, ...] = ()
    #: The engine flags and the keys of `--engine-option` that it takes. None leaves them unchecked.
    options: Collection[str] | None = ("max_batch_size", "session_len")
    advice = Advice()
    #: MODEL names files, which may be on the hub. Otherwise it may be a mere label.
    loads_model = True
    needs_gpu = simulated = over_http = False
    #: Each request may have its own `temperature`, `top_p` and `top_k`.
    samples_each_request = True
    #: The engine reads CUDA_VISIBLE_DEVICES as numbers. Other engines get UUIDs, which cannot be mistaken.
    gpus_by_index = False
    #: Why `--torch-trace` cannot work.
    trace_refusal: str | None = None
    layout = Layout()
    #: The rule by which a dry run predicts its memory, or why there is none.
    memory_rule: type[Prediction] | str = "we have no rule for this engine"
    #: Options that we choose where the user does not. A resumed run keeps the values that it began with.
    chosen_options: tuple[str, ...] = ("max_batch_size", "session_len")
    #: The distributions that its own server needs, besides `packages`.
    server_packages: tuple[str, ...] = ()
    #: A `--server-cmd` that starts its own server with default settings, from {python}, {model} and {port}.
    server_command: str | None = None

    @property
    def title(self) -> str:
        return f"--backend {self.name}"

    @property
    def options_title(self) -> str:
        return self.title

    def advice_for(self, engine_name: str | None) -> Advice:
        """Its advice once the engine has said what it is."""
        return self.advice

    def installed_in(self, interpreter: Interpreter, settings: Settings, subject: str) -> Backend:
        """This backend as the interpreter has it. `subject` names it in a `NotInstalled` error."""
        for package in (*self.packages, *(["torch"] if settings.torch_trace else [])):
            if package not in interpreter.packages:
                who = subject if package in self.packages else "--torch-trace"
                raise NotInstalled(f"{who} needs {package}.", f"{interpreter.pip} install {package}")
        return self

    def offer(self, flag: str, value: object) -> str | None:
        """How to name this backend to someone who needs the flag. None if no release of it takes that."""
        return self.title if flag in (self.options or ()) else None

    def acts_on(self, flag: str, value: object) -> bool:
        return flag in (self.options or ())

    def instead_of(self, flag: str) -> str | None:
        """A sentence that names its own option, for a flag that it does not act on."""
        return None

    def objection(self, settings: Settings, flag: str) -> str | None:
        """Why a flag that it acts on cannot work with these settings."""
        return None

    def does_anyway(self, flag: str, value: object) -> bool:
        """Whether the value asks for what the engine does without the flag."""
        usual = {"enable_prefix_caching": False, "eager_mode": False, "quant_policy": 0, "dtype": "auto"}
        return value == (1 if flag in ("tp", "dp", "cp", "ep") else usual.get(flag))

    def upstream_had(self, flag: str, value: object, chosen_by_user: bool) -> bool:
        """Whether this may be a command line of lmdeploy's own script, which can leave `--backend` out."""
        return not chosen_by_user

    def option_for(self, flag: str) -> str:
        """The key of `--engine-option` that sets the same thing as the flag."""
        return flag

    def prepare(self, settings: Settings, varied: Mapping[str, Any]) -> tuple[Settings, Warnings]:
        """Its own checks, after the general ones. Returns the settings to run with."""
        return settings, []

    def gpu_count(self, settings: Settings) -> int:
        """The GPUs to set aside for one worker that is not on the CPU."""
        tp, dp, cp, ep = (option_count(settings, name) for name in ("tp", "dp", "cp", "ep"))
        return dp * tp * math.gcd(cp, ep)

    def host_bytes(self, device: str | None, has_gpu: bool) -> int | None:
        """The host's free memory, where the engine would run on the CPU."""
        return None

    def options_for_memory(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options as its memory rule reads them: under our flags' names, with this release's defaults."""
        return dict(options)

    def why_unpredictable(self, options: Mapping[str, Any]) -> str | None:
        """Why its memory rule does not hold for these options."""
        return None

    def comparable(self, used: Mapping[str, Any]) -> dict[str, Any]:
        """From the settings that an engine reported, those that other engines have under other names."""
        return {}

    def context_for(self, settings: Settings, request_tokens: int) -> int:
        """A context in which the request is sure to fit. lmdeploy wants two tokens and a block to spare."""
        return request_tokens + block_tokens(settings.asked_options()) + 2

    def sized_options(self, settings: Settings, sessions: int, context_tokens: int) -> dict[str, Any]:
        """The options that we choose for a run's highest load and longest context. The user's own win.

        A size may instead go in a dict under `AT_LEAST`: the engine then takes its own default if that is more.
        """
        return {"max_batch_size": sessions, "session_len": max(settings.session_len, context_tokens)}


def option_count(settings: Settings, name: str) -> int:
    """A count such as tp, 1 by default. It is parsed here since `--engine-option` can hold anything."""
    value = settings.asked_options().get(name, 1)
    try:
        return integer()(value)
    except ValueError as expected:
        raise UsageError(f"--engine-option {name}: expected {expected}, not '{value}'.") from None
