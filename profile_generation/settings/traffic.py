"""Flags for real traffic, shapes of load and objectives."""

from __future__ import annotations

import math
from dataclasses import dataclass

from profile_generation.settings.grid import MAX_CLIENT_NODES, MAX_REQUEST_TOKENS, MAX_SESSIONS
from profile_generation.settings.groups import group_field
from profile_generation.settings.objectives import parse_limit
from profile_generation.settings.option import option
from profile_generation.settings.values import choice, integer, many, number, path, positive, switch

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


def _speeds(raw: object) -> float | tuple[float, ...]:
    """One speed is a plain number, as runs and configs have always saved it."""
    speeds = many(number(1e-6, 1e9))(raw)
    if len(set(speeds)) < len(speeds):
        raise ValueError("each speed once")
    return speeds if len(speeds) > 1 else speeds[0]


def _window_s(raw: object) -> tuple[float, float]:
    # YAML reads an unquoted 10:30 as the number 630, so a number alone is refused.
    ends = raw if isinstance(raw, list | tuple) else str(raw).split(":")
    try:
        begin, end = (number()(each) if str(each).strip() else None for each in ends)
        if (begin or 0) < (end := math.inf if end is None else end):
            return begin or 0.0, end
    except ValueError:
        pass
    raise ValueError("START:END in seconds, such as 600:900, 600: or :900 (quoted in YAML), with START first")


def _window(raw: object) -> str:
    return ":".join(f"{each:.15g}" if math.isfinite(each) else "" for each in _window_s(raw))


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    dataset: str | None = option(
        None,
        path,
        "conversations, prompts or a trace: JSON, JSON Lines, CSV, Parquet or text, gzipped or not; "
        "or a folder of agentic sessions",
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
        choice("sharegpt", "requests", "random"),
        "how to use DATASET: sharegpt takes prompts and lengths from any format; requests sends rows as "
        "written; random draws lengths (default: requests if rows have a body, tools, media, a length "
        "limit or a timestamp, else sharegpt)",
        "NAME",
        commands=_DATA,
    )
    sharegpt_output_len: int | None = option(
        None,
        integer(4, MAX_REQUEST_TOKENS),
        "one output length for every row of DATASET",
        "N",
        aliases=("--sharegpt-output-len",),
        commands=_DATA,
    )
    max_prompt_tokens: int = option(
        1024,
        integer(4, MAX_REQUEST_TOKENS),
        "skip longer prompts (default: 1024, and no limit on a trace)",
        "N",
        commands=_DATA,
    )
    random_input_len: int | None = option(None, _LENGTH, "the longest random prompt", "N", commands=_DATA)
    random_output_len: int | None = option(None, _LENGTH, "the longest random output", "N", commands=_DATA)
    random_range_ratio: float = option(
        0.0, number(0, 1), "the shortest random length as a share of the longest", "SHARE", commands=_DATA
    )
    prompt_source: str | None = option(
        None, path, "cut prompts from this text, not from random token ids", "FILE"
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
        "arrivals a second; they do not wait for earlier requests",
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
    duration: float | None = option(None, positive, "start no request after S seconds", "S")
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
    replay_speed: float | tuple[float, ...] = option(
        1.0,
        _speeds,
        "play a trace F times as fast; 1,2,4 gives three points; a search starts here",
        "F",
        commands=_DATA,
    )
    window: str | None = option(
        None,
        _window,
        "replay these seconds of a trace, counted from its first row",
        "START:END",
        commands=_DATA,
    )
    scale_lengths: float = option(
        1.0, number(1e-6, 1000), "multiply a trace's lengths and shared prefixes by F", "F", commands=_DATA
    )
    slo: tuple[str, ...] = option(
        (),
        many(lambda raw: str(parse_limit(raw)), r"\s*[,;]\s*|(?<=s)\s+(?=[a-zA-Z])"),
        "limits, such as 'ttft.p99<=500ms' 'itl.p95<=50ms'",
        "OBJECTIVE",
        shape="list",
    )
    group_by: str | None = option(
        None,
        group_field,
        "figures for each value of a row's field; prompt_tokens gives ranges of length",
        "FIELD",
    )
    search: str = option(
        "concurrency",
        choice("concurrency", "rate"),
        "what to raise, concurrency or rate",
        "LOAD",
        commands=_SEARCH,
    )
    max_concurrency: int = option(
        256,
        integer(1, MAX_SESSIONS * MAX_CLIENT_NODES),
        "the search's upper bound; with --search rate, a cap, if you set it",
        "N",
        commands=_SEARCH,
    )
    max_rate: float = option(
        1000.0, _RATE, "the upper bound of --search rate, or of a trace's mean rate", "R", commands=_SEARCH
    )
    gpu_hour_price: float | None = option(
        None,
        positive,
        "one GPU's hourly price, for the cost of tokens",
        "PRICE",
        affects_results=False,
    )
    server_gpus: int | None = option(
        None, integer(1, 1_000_000), "the server's GPUs, for its cost", "N", affects_results=False
    )
    target_rate: float | None = option(
        None,
        _RATE,
        "count the replicas for R arrivals a second",
        "R",
        commands=_SEARCH,
        affects_results=False,
    )

    @property
    def replay_speeds(self) -> tuple[float, ...]:
        return self.replay_speed if isinstance(self.replay_speed, tuple) else (self.replay_speed,)

    @property
    def window_s(self) -> tuple[float, float]:
        return _window_s(self.window or ":")

    @property
    def random_lengths(self) -> bool:
        return self.dataset_name == "random"

    @property
    def whole_requests(self) -> bool:
        return self.dataset_name == "requests"

    @property
    def lengths_from_file(self) -> bool:
        return self.dataset is not None and not self.random_lengths

    @property
    def text_source(self) -> str | None:
        """The file that prompts are cut from. Upstream's random data takes its text from DATASET."""
        return self.prompt_source or (self.dataset if self.random_lengths else None)

    @property
    def open_loop(self) -> bool:
        """Whether arrivals follow a rate. A timed trace does not count: only reading its file reveals it."""
        return bool(self.rate) or self.search == "rate"
