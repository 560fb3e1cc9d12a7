"""Flags for real traffic, shapes of load and objectives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from profile_generation.errors import UsageError
from profile_generation.settings.grid import MAX_REQUEST_TOKENS, MAX_SESSIONS
from profile_generation.settings.objectives import parse_limit
from profile_generation.settings.option import flag, option
from profile_generation.settings.values import choice, integer, many, number, path, positive, switch

if TYPE_CHECKING:
    from profile_generation.settings.settings import Settings

MAX_REQUESTS = 10_000_000
_LENGTH = integer(1, MAX_REQUEST_TOKENS)
_RATE = number(1e-6, 1e6)
_DATA = ("throughput", "capacity")
_SEARCH = ("capacity",)


def _stagger(raw: object) -> float | str:
    if isinstance(raw, bool):
        return "auto" if raw else 0.0
    if str(raw).strip().lower() == "auto":
        return "auto"
    try:
        return number(0, 86_400)(raw)
    except ValueError:
        raise ValueError("seconds up to 86400, 0 for none, or auto") from None


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    dataset: str | None = option(
        None,
        path,
        "conversations, prompts or a timed trace: JSON, JSON Lines, CSV or text, gzipped or not",
        "DATASET",
        shape="positional",
        commands=_DATA,
    )
    num_prompts: int | None = option(
        None,
        integer(1, MAX_REQUESTS),
        "requests in each point; with --turns, conversations",
        "N",
        aliases=("-n",),
        defaults={"throughput": 5000},
    )
    dataset_name: str = option(
        "sharegpt",
        choice("sharegpt", "random"),
        "sharegpt takes prompts and lengths from DATASET, whatever its format; random draws the lengths",
        "NAME",
        commands=_DATA,
    )
    sharegpt_output_len: int | None = option(
        None,
        integer(4, MAX_REQUEST_TOKENS),
        "one output length, in place of the replies'",
        "N",
        commands=_DATA,
    )
    max_prompt_tokens: int = option(
        1024, integer(4, MAX_REQUEST_TOKENS), "skip a data set's longer prompts", "N", commands=_DATA
    )
    random_input_len: int | None = option(None, _LENGTH, "the longest random prompt", "N", commands=_DATA)
    random_output_len: int | None = option(None, _LENGTH, "the longest random output", "N", commands=_DATA)
    random_range_ratio: float = option(
        0.0, number(0, 1), "the shortest random length as a share of the longest", "SHARE", commands=_DATA
    )
    prompt_source: str | None = option(
        None, path, "cut prompts from this file's text, in place of random token ids", "FILE"
    )
    no_stream_output: bool = option(False, switch, "take each reply whole, at its end", commands=_DATA)
    skip_tokenize: bool = option(False, switch, "tokenize before the clock starts", commands=_DATA)
    skip_detokenize: bool = option(False, switch, "do not turn the output into text", commands=_DATA)
    cancel_rate: float = option(
        0.0, number(0, 1), "the share of requests to cancel, each at a random token", "SHARE", commands=_DATA
    )
    use_uvloop: bool = option(False, switch, "run an async engine's sessions on uvloop")
    rate: tuple[float, ...] = option(
        (),
        many(_RATE),
        "open loop: arrivals a second, whether or not earlier ones are done",
        "R",
        shape="list",
        commands=("sweep", "throughput"),
    )
    arrival: str = option(
        "poisson", choice("poisson", "constant", "gamma"), "poisson, constant or gamma", "KIND"
    )
    burstiness: float = option(
        0.5, number(0.01, 1000), "the shape of gamma arrivals: under 1 is burstier than Poisson", "K"
    )
    duration: float | None = option(None, positive, "start no request later than S seconds into a point", "S")
    stagger: float | str = option(
        0.0,
        _stagger,
        "spread the sessions' starts over S seconds; alone or auto, over one warm-up request's time",
        "S",
        shape="optional",
        defaults={"capacity": "auto"},
    )
    shared_prefix: int = option(
        0, integer(0, MAX_REQUEST_TOKENS), "leading prompt tokens that requests share, primed beforehand", "N"
    )
    num_prefixes: int = option(1, integer(1, MAX_SESSIONS), "distinct shared prefixes, taken in turn", "N")
    turns: int = option(1, integer(1, 10_000), "turns in a conversation; each carries the real replies", "N")
    turn_tokens: int | None = option(
        None, _LENGTH, "prompt tokens that each later turn adds (default: as many as the first)", "N"
    )
    think_time: float = option(0.0, number(0, 86_400), "seconds between a reply and the next turn", "S")
    replay_speed: float = option(
        1.0, number(1e-6, 1e9), "play a timed trace F times as fast", "F", commands=("throughput",)
    )
    slo: tuple[str, ...] = option(
        (),
        many(lambda raw: str(parse_limit(raw)), r"\s*[,;]\s*|(?<=s)\s+(?=[a-zA-Z])"),
        "objectives, such as 'ttft.p99<=500ms' 'itl.p95<=50ms'",
        "OBJECTIVE",
        shape="list",
    )
    search: str = option(
        "concurrency", choice("concurrency", "rate"), "concurrency or rate", "LOAD", commands=_SEARCH
    )
    max_concurrency: int = option(
        256,
        integer(1, MAX_SESSIONS),
        "the search's upper bound; with --search rate, a cap on requests in flight, if you set it",
        "N",
        commands=_SEARCH,
    )
    max_rate: float = option(1000.0, _RATE, "the upper bound of --search rate", "R", commands=_SEARCH)
    gpu_hour_price: float | None = option(
        None,
        positive,
        "what one GPU costs an hour, for the cost of a million tokens",
        "PRICE",
        commands=_SEARCH,
        affects_results=False,
    )

    @property
    def random_lengths(self) -> bool:
        return self.dataset_name == "random"

    @property
    def lengths_from_file(self) -> bool:
        return self.dataset is not None and not self.random_lengths

    @property
    def text_source(self) -> str | None:
        """The file that prompts are cut from. Upstream's random data takes its text from DATASET."""
        return self.prompt_source or (self.dataset if self.random_lengths else None)

    @property
    def open_loop(self) -> bool:
        """Arrivals follow a rate. A timed trace is known only once its file is read."""
        return bool(self.rate) or self.search == "rate"


def refuse(settings: Settings, names: str, reason: str) -> None:
    """Refuse the first of these settings, named with spaces between, that the user set."""
    for name in names.split():
        if name in settings.given and getattr(settings, name) is not False:
            raise UsageError(f"{flag(name)} {reason}.")


def check_traffic(settings: Settings) -> None:
    """Refuse every combination in which a traffic flag would do nothing."""
    _check_data(settings)
    _check_load(settings)
    _check_requests(settings)
    _check_objectives(settings)


def _check_data(s: Settings) -> None:
    if s.random_lengths:
        if s.random_input_len is None or s.random_output_len is None:
            raise UsageError("--dataset-name random needs both --random-input-len and --random-output-len.")
        if s.dataset:
            refuse(s, "prompt_source", "and DATASET would both give the text. Leave one out")
    else:
        refuse(s, "random_input_len random_output_len random_range_ratio", "needs --dataset-name random")
        if s.dataset is None and (s.command == "throughput" or "dataset_name" in s.given):
            raise UsageError(
                f"{s.command} needs a DATASET before MODEL, or random data: "
                "--dataset-name random --random-input-len 512 --random-output-len 128."
            )
    if s.lengths_from_file:
        refuse(s, "turn_tokens", "has no effect: DATASET gives the turns. Leave it out")
    else:
        refuse(s, "sharegpt_output_len max_prompt_tokens", "applies only to prompts taken from a DATASET")
    if s.dataset or s.random_lengths:
        refuse(
            s,
            "prompt_tokens completion_tokens",
            "has no effect: the data set gives the lengths. Leave it out",
        )
    else:
        refuse(s, "skip_tokenize skip_detokenize", "needs a data set: fixed shapes are never tokenized")
    if s.command == "capacity" and max(len(s.prompt_tokens), len(s.completion_tokens)) > 1:
        raise UsageError("capacity searches one shape at a time. Give -pt and -ct one length each.")


def _check_load(s: Settings) -> None:
    if s.open_loop:
        refuse(s, "test_round", "has no effect on arrivals at a rate. Use -n or --duration")
        if s.stagger:
            refuse(
                s, "stagger", "has no effect on arrivals at a rate, which are already spread. Leave it out"
            )
        if s.command == "sweep" and s.num_prompts is None and s.duration is None:
            raise UsageError("--rate needs an end: add -n REQUESTS or --duration SECONDS.")
    else:
        needed = "--search rate" if s.command == "capacity" else "--rate"
        refuse(s, "arrival burstiness max_rate", f"needs {needed}")
        if s.num_prompts is not None or s.duration is not None:
            refuse(s, "test_round", "has no effect where -n or --duration ends a point. Leave one out")
    if s.stagger == "auto" and s.warmup_round == 0:
        refuse(s, "warmup_round", "0 leaves no request to time for --stagger. Give that seconds, or 0")
    if s.arrival != "gamma":
        refuse(s, "burstiness", "needs --arrival gamma")
    if s.dataset is None or s.random_lengths:
        refuse(s, "replay_speed", "needs a timed trace as DATASET")


def _check_requests(s: Settings) -> None:
    if s.turns == 1:
        refuse(s, "think_time turn_tokens", "needs --turns 2 or more")
    if not s.shared_prefix:
        refuse(s, "num_prefixes", "needs --shared-prefix")
    elif not s.lengths_from_file:
        length = s.random_input_len or min(s.prompt_tokens)
        if s.shared_prefix >= length:
            raise UsageError(
                f"--shared-prefix {s.shared_prefix} is part of the prompt and leaves nothing of {length} "
                "tokens. Shorten it or lengthen the prompts."
            )
    if s.no_stream_output and s.cancel_rate:
        raise UsageError("--cancel-rate stops a request at a token, so it needs streaming. Leave one out.")
    if s.uses_server:
        refuse(s, "skip_detokenize", "has no effect on a server, which always sends text. Leave it out")
        if s.api == "chat":
            refuse(s, "skip_tokenize", "sends token ids, which --api chat does not take. Leave one out")


def _check_objectives(s: Settings) -> None:
    if s.command == "capacity" and not s.slo:
        raise UsageError("capacity needs an objective, such as --slo 'ttft.p99<=500ms'.")
    longest_output = s.random_output_len or max(s.completion_tokens)
    for limit in map(parse_limit, s.slo):
        if s.no_stream_output and limit.metric != "e2e":
            raise UsageError(f"--slo '{limit}' cannot be measured with --no-stream-output. Only e2e can.")
        if longest_output == 1 and limit.metric not in ("ttft", "e2e"):
            raise UsageError(f"--slo '{limit}' cannot be measured on one output token. Ask for two or more.")
