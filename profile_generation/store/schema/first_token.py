"""Where first-token time went. docs/report.md defines each part."""

from __future__ import annotations

from msgspec import Struct


class Split(Struct, kw_only=True):
    """The mean first-token time of some requests, in parts that add up to it."""

    requests: int
    ttft_ms: float
    #: None: nothing was recorded that could show this part, and its time is under `unknown`.
    ms_by_part: dict[str, float | None]
    #: The mean length of their prompts, and of the prompts that they waited behind, without cached tokens.
    prompt_tokens: float
    behind_prompt_tokens: float | None = None
    #: The largest part, and what to try against it on this engine.
    cause: str
    remedy: str


class FirstTokenSplits(Struct, kw_only=True):
    #: Of the middle tenth of the requests by first-token time, and of the slowest hundredth.
    median: Split
    slowest: Split
