"""The parts of a server's JSON that we read. The decoder skips the rest without building it."""

from __future__ import annotations

import contextlib
import email.utils
import json
import math
import time
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from profile_generation.protocol.failures import RequestError

#: What a recording can hold.
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
#: A count that is recorded as it came. The analysis names one that is impossible.
Fact = Annotated[int, msgspec.Meta(gt=-(1 << 62), lt=1 << 62)]


class Delta(Struct, gc=False):
    role: Any = None
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    tool_calls: Any = None
    refusal: Any = None

    @property
    def has_reasoning(self) -> bool:
        """Some providers stream it only as a list of parts. An encrypted part or a signature is no token."""
        if self.reasoning_content or self.reasoning:
            return True
        parts = self.reasoning_details
        return type(parts) is list and any(type(part) is dict and part.get("text") for part in parts)


class Choice(Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    #: vLLM's and SGLang's name, and lmdeploy's.
    token_ids: list[int] | None = None
    output_ids: list[int] | None = None


class TokenDetails(Struct, gc=False):
    cached_tokens: Fact | None = None
    reasoning_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    total_tokens: Count | None = None
    #: Where SGLang, Google's gateways and Anthropic's put those details.
    reasoning_tokens: Count | None = None
    thoughts_token_count: Count | None = None
    cache_read_input_tokens: Fact | None = None

    @property
    def cached_tokens(self) -> int | None:
        told = self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None
        return self.cache_read_input_tokens if told is None else told

    @property
    def thinking_tokens(self) -> int:
        told = self.completion_tokens_details.reasoning_tokens if self.completion_tokens_details else None
        return told or self.reasoning_tokens or self.thoughts_token_count or 0


class ServerTimes(Struct, gc=False):
    """vLLM's own account."""

    queue_time_ms: float | None = None
    #: Counted from the request's first scheduling.
    time_to_first_token_ms: float | None = None


class Timings(Struct, gc=False):
    """llama.cpp's own account."""

    predicted_n: Count | None = None
    predicted_ms: float | None = None
    draft_n: Fact | None = None
    draft_n_accepted: Fact | None = None


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    metrics: ServerTimes | None = None
    error: Any = None


decode_chunk = msgspec.json.Decoder(Chunk, strict=False).decode


def decode_leniently(data: bytes) -> Chunk:
    """For what the fast decoder refuses: -Infinity, half a character, an error without its wrapper, a bad count."""
    try:
        chunk = json.loads(data.decode(errors="replace"))
        for name, kind in (("usage", Usage), ("timings", Timings), ("metrics", ServerTimes)):
            if isinstance(chunk, dict) and name in chunk:
                chunk[name] = readable(chunk[name], kind)
        return msgspec.convert(chunk, Chunk, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError):
        shown = data[:4096].decode(errors="replace")
        raise RequestError(
            "bad_stream", f"the server sent what is not a completion in JSON: {shown}"
        ) from None


def readable(counts: object, kind: type[Struct]) -> dict[str, Any] | None:
    """The members that are what they should be. A bad count costs its own figure, and not the reply."""
    if not isinstance(counts, dict):
        return None
    kept = {}
    for name, value in counts.items():
        with contextlib.suppress(ValueError, OverflowError, msgspec.ValidationError):
            msgspec.convert({name: value}, kind, strict=False)
            kept[name] = value
    return kept


def retry_after_s(name: bytes, value: bytes) -> float | None:
    """The wait that a `Retry-After` or `Retry-After-Ms` header asks for, as a number or as a date."""
    text = value.decode("latin-1").strip()
    try:
        wait_s = float(text) / (1000 if name.endswith(b"-ms") else 1)
    except ValueError:
        try:
            date = email.utils.parsedate_tz(text)
            wait_s = email.utils.mktime_tz(date) - time.time() if date else math.nan
        except (ValueError, LookupError, OverflowError):
            return None
    return max(0.0, wait_s) if math.isfinite(wait_s) else None


def error_message(body: bytes) -> str:
    """The words in an error's body, whichever way the server wraps them."""
    text = body.decode(errors="replace")
    try:
        return message_in(json.loads(text))
    except (ValueError, RecursionError):
        return " ".join(text.split())


def message_in(error: Any) -> str:
    if isinstance(error, dict):
        if "msg" in error:  # pydantic's; its "input" would repeat the whole prompt
            return f"{error.get('loc', '')} {error['msg']}".strip()
        inner = error.get("error") or error.get("message") or error.get("detail")
        words = message_in(inner) if inner else json.dumps(error)
        # A gateway's own message says only that its provider refused. The provider's words are here.
        raw = inner and isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw")
        if not raw:
            return words
        return f"{words}: {error_message(raw.encode(errors='replace')) if isinstance(raw, str) else message_in(raw)}"
    if isinstance(error, list):
        return "; ".join(map(message_in, error))
    return " ".join(str(error).split())
