"""What was learned of an engine: what its steps cost, how it schedules them, and how well that fits."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from profile_generation.predict.load import Lengths, Load
from profile_generation.predict.outcome import Outcome

#: The prompt tokens in one step past which each further token may cost more.
KNEES = (128, 256, 512, 1024, 2048, 4096)
#: What must stay within the cache. "growing": the tokens held now, and the newest request is preempted when
#: they outgrow it. "reserved": every prompt with its whole output. "peak": the most that the batch will hold
#: before it ends. "padded" and "padded_square": the peak of batch × longest, and of batch × longest².
CacheRule = Literal["growing", "reserved", "peak", "padded", "padded_square"]
Source = Literal["engine", "learned"]


@dataclass(frozen=True)
class Costs:
    """Milliseconds, none of them negative. The methods take numbers or arrays, and are linear in the fields."""

    #: Any step that decodes, and each step of an engine that mixes prefill in.
    step: float = 0.0
    sequence: float = 0.0
    #: For each token that the decoding sequences hold, and for each of batch × longest.
    context_token: float = 0.0
    padded_context_token: float = 0.0
    #: Any step that holds prompt tokens, and each prompt in it.
    prefill: float = 0.0
    prompt: float = 0.0
    prompt_token: float = 0.0
    #: Added for each token past each of `KNEES`.
    past_knees: tuple[float, ...] = (0.0,) * len(KNEES)
    #: For each prompt token × the tokens that it attends to.
    attention: float = 0.0
    #: For each of prompts × longest, and of prompts × longest².
    padded_token: float = 0.0
    padded_square: float = 0.0
    #: Rebuilding the batch after requests joined it, and after some left: for each sequence, and for each of
    #: batch × longest.
    join_sequence: float = 0.0
    join_token: float = 0.0
    leave_sequence: float = 0.0
    leave_token: float = 0.0
    #: Outside the steps: from the send to the engine's queue, and from a step back to the client.
    request: float = 0.0

    def times(self, factor: float) -> Costs:
        scaled: dict[str, Any] = {
            name: ms * factor for name, ms in vars(self).items() if name != "past_knees"
        }
        return Costs(**scaled, past_knees=tuple(ms * factor for ms in self.past_knees))

    def decode_ms(self, sequences: Any, context: Any, longest: Any) -> Any:
        """A step's decoding, without `step`."""
        per_sequence = self.sequence + self.padded_context_token * longest
        return per_sequence * sequences + self.context_token * context

    def join_ms(self, sequences: Any, longest: Any) -> Any:
        return (self.join_sequence + self.join_token * longest) * sequences

    def leave_ms(self, sequences: Any, longest: Any) -> Any:
        return (self.leave_sequence + self.leave_token * longest) * sequences

    def prefill_ms(self, prompts: Any, tokens: Any, attended: Any, longest: Any) -> Any:
        """A step's prompts, without `step`."""
        per_prompt = self.prompt + (self.padded_token + self.padded_square * longest) * longest
        total = self.prefill + per_prompt * prompts + self.prompt_token * tokens + self.attention * attended
        for knee, cost in zip(KNEES, self.past_knees):
            if cost:
                total = total + cost * (tokens - knee) * (tokens > knee)
        return total


@dataclass(frozen=True)
class Scheduler:
    """The rules that say what goes into each step. A limit of None was neither reported nor reached."""

    #: Prompts share steps with decoding. Otherwise a prefill is a step of its own, and decoding waits.
    mixed: bool = False
    #: The most tokens in a step. A prompt that does not fit is cut into chunks.
    token_budget: int | None = None
    #: New requests join once batch × (1 − steps since the last prefill ÷ this) of them wait, and never
    #: straight after another prefill. 0: at once.
    company_steps: int = 0
    #: A step is planned while the one before it runs, so a new request misses one more.
    plans_ahead: bool = False
    #: The share of the running step that has passed by then. It decides who is in the second step of a burst.
    launch_share: float = 0.0
    max_sequences: int | None = None
    #: In tokens, or for "padded_square" in tokens².
    cache_size: int | None = None
    cache_rule: CacheRule = "growing"
    block_tokens: int = 1
    #: A request that fits the cache may pass one that does not, if it came at most this much later.
    overtake_ms: float = 0.0
    #: Above 1 under speculative decoding, or where the server sends several tokens at a time.
    tokens_per_step: float = 1.0


@dataclass(frozen=True)
class Engine:
    """All that a simulation needs."""

    costs: Costs
    scheduler: Scheduler
    #: From a reply's last token to its session's next request.
    turnaround_ms: float = 0.0
    #: The least time between two requests' reaching the queue, which spreads a burst.
    intake_ms: float = 0.1
    #: The share of replies whose first token comes with the second.
    first_held_share: float = 0.0

    def with_rules(self, **rules: Any) -> Engine:
        return dataclasses.replace(self, scheduler=dataclasses.replace(self.scheduler, **rules))


@dataclass(frozen=True, eq=False)
class FittedPoint:
    """A measured point, and the same requests run through the model."""

    id: str
    load: Load
    measured: Outcome
    replayed: Outcome

    def error(self, figure: str) -> float | None:
        """Replayed ÷ measured − 1."""
        measured, replayed = self.measured.figure(figure), self.replayed.figure(figure)
        return replayed / measured - 1 if measured and replayed else None


@dataclass(frozen=True, eq=False)
class Model:
    engine: Engine
    #: Engines with other rules that explain the run as well. The bands cover them.
    rivals: list[Engine]
    #: One for each repeat.
    points: list[FittedPoint]
    #: Those of every fitted request, for a load that names none.
    lengths: Lengths
    #: Where `token_budget`, `max_sequences` and `cache_size` come from, for each that is not None.
    sources: dict[str, Source]
    #: The ids of the points that were not fitted, each with the reason.
    left_out: dict[str, str]
    #: The steps that the costs were fitted to, and the median size of their relative error.
    steps: int
    step_error: float
