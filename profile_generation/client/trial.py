"""A few short requests before the clock starts, which find out what this server takes."""

from __future__ import annotations

import dataclasses
import random
import re
from collections.abc import Sequence
from time import monotonic_ns, sleep
from typing import Any

from profile_generation.checkpoint.tokenizer import Tokenizer
from profile_generation.client.apis.reading import member
from profile_generation.client.apis.table import APIS
from profile_generation.client.dialect import ALL_TOKENS, Dialect
from profile_generation.client.reply import Reply
from profile_generation.client.server_info import ServerInfo, is_same_model, refusal
from profile_generation.client.transport.exchange import Exchange
from profile_generation.client.transport.pool import Pool
from profile_generation.client.usage import PromptCounting
from profile_generation.client.vocabulary import WORDS, Vocabulary, word_ids
from profile_generation.protocol.endpoint import ClientOptions
from profile_generation.protocol.failures import InputError, RequestError
from profile_generation.protocol.plan import Prompt
from profile_generation.protocol.recorder import LONGEST_RETRY_WAIT_S, OK, STALLED, RequestRecord

_PROMPT_TOKENS = 8
#: The output lengths to try before the point's own. Some hosted models refuse fewer than 16 tokens.
_OUTPUT_TOKENS = (2, 16)
#: The pauses before a request is tried again, after an answer that may be bad luck, such as a 500.
_RETRY_PAUSES_S = (0.1, 0.4)
#: The same after a busy answer, where the server does not say how long to wait.
_BUSY_PAUSES_S = (0.1, 0.1, 0.1, 0.2, 0.2, 0.4, 0.8, 1.6, 3.2)
_REJECTIONS = (400, 404, 405, 415, 422)
#: The statuses of an overloaded server, and its words inside a stream. They say nothing about the request.
_BUSY = (408, 429, 502, 503, 504, 529)
_BUSY_WORDS = re.compile(r"rate.?limit|overloaded|too many requests|insufficient_system_resource", re.I)
#: A refusal that names the limit on output tokens, in any API's spelling.
_LENGTH_WORDS = re.compile(r"max[_ ]?(completion|output|new)?[_ ]?tokens", re.I)
#: For each server, the field that makes it count the tokens of every chunk.
_RUNNING_TOTALS: dict[str | None, dict[str, Any]] = {
    "vLLM": {"stream_options.continuous_usage_stats": True},
    "SGLang": {"stream_options.continuous_usage_stats": True},
    "llama.cpp": {"timings_per_token": True},
    None: {"stream_options.continuous_usage_stats": True},
}
#: Ways to an exact length where `ignore_eos` is rejected. This one is `transformers serve`'s.
_INSTEAD_OF_IGNORE_EOS = {"generation_config": '{"eos_token_id": -1}'}
#: Fields that are dropped without a warning, since no figure's meaning depends on them.
_NICE_TO_HAVE = ("stream_options.continuous_usage_stats", "timings_per_token", "return_token_ids", "store")
#: Gives an ignored end-of-text a text, without which some servers send no event for it.
_SPECIAL_TOKENS = "skip_special_tokens"
#: Ids for an unknown vocabulary: inside every real one, and past the special ids that some begin with.
_BLIND_IDS = range(1000, 30_000)
_SAMPLE_WORDS, _LONG_SAMPLE_WORDS = 16, 72
#: A text on which different tokenizers disagree.
_ODD_TEXT = " 20481 naïve_idx=[0.75]; 東京の天気 Привет"


class _Answer(Reply):
    """The reply to a trial request. It also keeps its first bytes, which name the model."""

    head = b""

    def take_event(self, name: bytes, data: bytes, time_ns: int) -> bool:
        self.head = (self.head + data)[:4096]
        return super().take_event(name, data, time_ns)

    def take_whole(self, body: bytes, time_ns: int) -> None:
        self.head = body[:4096]
        super().take_whole(body, time_ns)

    @property
    def accepted(self) -> bool:
        return self.record.outcome == OK

    @property
    def is_busy(self) -> bool:
        return self.status in _BUSY or (self.status == 200 and bool(_BUSY_WORDS.search(self.record.error)))

    @property
    def model(self) -> str:
        found = re.search(rb'"model"\s*:\s*"([^"]*)"', self.head)
        return found[1].decode(errors="replace") if found else ""

    @property
    def prompt_tokens(self) -> int | None:
        return self.usage.prompt_tokens if self.accepted and self.usage else None


class Trial:
    """Sends the short requests, and keeps in `dialect` what the server has accepted so far."""

    def __init__(
        self, pool: Pool, server: ServerInfo, options: ClientOptions, model: str, timeout_s: float
    ) -> None:
        self._pool, self._server, self._options, self._timeout_s = pool, server, options, timeout_s
        self.warnings: list[tuple[str, str]] = []
        self.dropped: list[str] = []
        #: False if even a bare request fails. The measured requests will then fail under their own causes.
        self.works = True
        # Anthropic's API refuses a limit that does not exceed the budget for reasoning.
        budget = (
            member(options.extra_body, "thinking", "budget_tokens") if options.api == "messages" else None
        )
        self._lengths = (budget + 1,) if type(budget) is int and budget > 0 else _OUTPUT_TOKENS
        self._output_tokens = self._lengths[0]
        if options.managed and len(server.models) == 1:
            model = server.models[0]
        self.dialect = Dialect(options.endpoint, options.extra_body.get("model") or model, options.api)

    @property
    def least_output_tokens(self) -> int | None:
        """The shortest output that the server is known to take, if it has refused a shorter one."""
        return self._output_tokens if self.works and self._output_tokens > _OUTPUT_TOKENS[0] else None

    def settle_fields(self) -> None:
        wanted = self._wanted_fields()
        answer = self._try(fields=wanted)
        if not answer.accepted:
            answer = answer if answer.is_busy else self._bare_request()
            if not answer.accepted:
                self.works = False
                self._change(fields=wanted)
                return
            for name, value in wanted.items():
                if name != _SPECIAL_TOKENS or "ignore_eos" not in self.dropped or self._is_users(name):
                    answer = self._add_field(name, value) or answer
        self._check_model(answer)
        self._change(
            gives_usage=bool(answer.usage and answer.usage.completion_tokens),
            running_totals=answer.running_totals and answer.events > 1,
        )

    def choose_vocabulary(self, tokenizer: Tokenizer | None) -> Vocabulary:
        """The most exact way to make prompts that this server and this machine allow."""
        ids = _id_choices(self._server, tokenizer)
        if self.works and self.dialect.api == "completions":
            self._settle_ids(ids)
        if not self.dialect.takes_ids:
            ids = word_ids(tokenizer) if tokenizer else list(range(len(WORDS)))
        vocabulary = Vocabulary(ids, tokenizer)
        # Even a server that takes ids may need text: for a conversation, when there is no tokenizer.
        sample, model = "".join(random.sample(WORDS, _SAMPLE_WORDS)), self.dialect.model
        if tokenizer:
            vocabulary.count = lambda text: len(tokenizer.encode(text))
        elif (all_words := self._server.count_tokens(model, "".join(WORDS))) and all_words != len(WORDS):
            vocabulary.count = lambda text: self._server.count_tokens(model, text) or 0
        counted = self._prompt_tokens(sample)
        # The same words in another order, which no cache knows.
        reordered = "".join(f" {word}" for word in reversed(sample.split()))
        if counted and vocabulary.count:
            vocabulary.overhead_tokens = max(0, counted - vocabulary.count(sample))
        elif counted and (twice := self._prompt_tokens(2 * reordered)) and twice > counted:
            vocabulary.tokens_per_word = (twice - counted) / _SAMPLE_WORDS
            vocabulary.overhead_tokens = max(0, 2 * counted - twice)
        if counted:
            self._settle_counting(vocabulary, counted)
        return vocabulary

    def _settle_counting(self, vocabulary: Vocabulary, short_count: int) -> None:
        """Send a longer text twice, which shows how the server counts, and whether it counts what it has cached."""
        text = "".join(random.sample(WORDS, _LONG_SAMPLE_WORDS)) + _ODD_TEXT
        first, again = (self._ask(self.dialect, Prompt(text=text)) for _ in range(2))
        # A context that refuses this text refuses long prompts too, and does not cut them.
        if not (first.prompt_tokens and again.usage and again.prompt_tokens):
            return
        ours = vocabulary.count(text) + vocabulary.overhead_tokens if vocabulary.count else 0
        repeated = again.prompt_tokens + (again.usage.cached_tokens or 0)
        counting = PromptCounting(
            first.prompt_tokens > short_count,
            abs(first.prompt_tokens - ours) <= 2,
            repeated < first.prompt_tokens - _SAMPLE_WORDS,
            *self._server.cutting_context(self.dialect.model),
        )
        self._change(counting=counting)
        if counting.hides_cached:
            message = (
                "The server's count of a prompt leaves out what it has cached, so prompt lengths are our own "
                "counts, and a prompt that it cuts to its context may go unnoticed."
            )
            self.warnings.append(("prompt_length", message))

    def _settle_ids(self, ids: Sequence[int]) -> None:
        """Find out if a prompt may be ids. Some servers misread such a list, so their count is checked."""
        prompt = [*random.choices(ids, k=_PROMPT_TOKENS - 1), ids[-1]]
        answer = self._decisive(self._ask(self.dialect, Prompt(prompt)), "token ids")
        counted = answer.prompt_tokens or len(prompt)
        self._change(takes_ids=answer.accepted and 0 <= counted - len(prompt) <= 1)

    def _prompt_tokens(self, text: str) -> int | None:
        counts = self.works and self.dialect.gives_usage
        return self._ask(self.dialect, Prompt(text=text)).prompt_tokens if counts else None

    def _wanted_fields(self) -> dict[str, Any]:
        name, extra = self._server.name, dict(self._options.extra_body)
        extra.pop("model", None)
        api = APIS[self._options.api]
        fields = {"ignore_eos": True, **api.fields, **({} if api.reader else _RUNNING_TOTALS.get(name, {}))}
        if name not in ("llama.cpp", "Ollama") and extra.get("ignore_eos", True):
            fields[_SPECIAL_TOKENS] = False
        if name == "lmdeploy" and self._options.api == "chat":
            fields["return_token_ids"] = True
        if name == "vLLM" and self._options.api == "messages":  # this route ignores both fields above
            is_exact = (fields | self._options.sampling | extra)["ignore_eos"]
            fields = {"min_tokens": ALL_TOKENS} if is_exact else {}
        if "stream_options" in extra:
            theirs = extra.pop("stream_options")
            if isinstance(theirs, dict):
                extra |= {f"stream_options.{key}": value for key, value in theirs.items()}
            else:
                extra |= {key: None for key in fields if key.startswith("stream_options.")}
        # Of two fields that a server takes only apart, the later is dropped, so the user's come before sampling.
        return {k: v for k, v in (fields | extra | self._options.sampling | extra).items() if v is not None}

    def _is_users(self, name: str) -> bool:
        return name in self._options.extra_body

    def _bare_request(self) -> _Answer:
        """A request without optional fields, at the first output length that the server takes."""
        longer = {self._options.output_tokens} if self._options.output_tokens > self._lengths[-1] else set()
        for length in (*self._lengths, *longer):
            self._output_tokens = length
            answer = self._try()
            if "max_completion_tokens" in answer.record.error:
                answer = self._try(length_field="max_completion_tokens")
            if answer.accepted or answer.is_busy or answer.record.cause == STALLED:
                return answer
        dialect = self.dialect
        unlisted = self._server.models and not self._server.lists(dialect.model)
        # A server's own fault is no fault of the address or the name.
        if answer.status >= 500 or not (
            unlisted or answer.status in _REJECTIONS or b"<html" in answer.head.lower()
        ):
            return answer
        if unlisted:
            remedy = (
                f"Give one of those as {'--extra-body model=NAME' if self._is_users('model') else 'MODEL'}."
            )
        elif _LENGTH_WORDS.search(answer.record.error):
            remedy = (
                f"It refused up to {self._output_tokens} output tokens, so ask for a number that it takes, with "
                "--completion-tokens or, for a data set, --output-len."
            )
        else:
            other = "completions" if dialect.api == "chat" else "chat"
            remedy = f"Check --url and MODEL, or try --api {other}, with no route at the end of --url."
            remedy = f"Check MODEL, or try --api {other}." if self._options.managed else remedy
        raise InputError(
            f"{dialect.endpoint.origin}{dialect.path} refused a request for the model '{dialect.model}' "
            f"({answer.record.error.rstrip('.')}). {self._server.listing} {remedy}"
        )

    def _decisive(self, answer: _Answer, subject: str) -> _Answer:
        """A busy answer settles nothing, and a guess could fail every request or change what is measured."""
        if answer.is_busy:
            raise RequestError(
                "busy",
                f"{self.dialect.endpoint.origin} stayed busy ({answer.record.error[:200]}), so it is unknown whether "
                f"it takes {subject}. Try again later with --resume.",
            )
        return answer

    def _add_field(self, name: str, value: Any) -> _Answer | None:
        answer = self._decisive(self._try(fields={**self.dialect.fields, name: value}), f"'{name}'")
        if answer.accepted:
            return answer
        self.dropped.append(name)
        note = f"The server rejected '{name}', so requests go without it ({answer.record.error[:200]})."
        if name == "ignore_eos":
            instead = self._try(fields=self.dialect.fields | _INSTEAD_OF_IGNORE_EOS)
            if self._decisive(instead, "'generation_config'").accepted:
                note = (
                    "The server rejected 'ignore_eos'; 'generation_config' gets exact lengths in its place."
                )
                self.warnings.append(("field_dropped", note))
                return instead
            note += " Replies may end early, which --allow-short-output accepts."
        if name not in (*_NICE_TO_HAVE, _SPECIAL_TOKENS) or self._is_users(name):
            self.warnings.append(("field_dropped", note))
        return None

    def _check_model(self, answer: _Answer) -> None:
        """Refuse a MODEL that the server lacks. One with a single model may answer to any name."""
        model, listed = self.dialect.model, self._server.models
        if len(listed) != 1 or self._server.lists(model) or self._is_users("model"):
            return
        if answer.model == model or not is_same_model(
            model, answer.model
        ):  # an echo of our name proves nothing
            raise InputError(
                f"{self.dialect.endpoint.origin} has no model '{model}'. {self._server.listing} "
                "Give that as MODEL, and name its tokenizer with --tokenizer if you have it."
            )

    def _change(self, **changes: Any) -> None:
        self.dialect = dataclasses.replace(self.dialect, **changes)

    def _try(self, **changes: Any) -> _Answer:
        """Send a request with these changes to the dialect, and keep them if the server accepts it."""
        text = "".join(random.choices(WORDS, k=_PROMPT_TOKENS))
        answer = self._ask(dataclasses.replace(self.dialect, **changes), Prompt(text=text))
        if answer.accepted:
            self._change(**changes)
        return answer

    def _ask(self, dialect: Dialect, prompt: Prompt) -> _Answer:
        failed_pauses_s, busy_pauses_s, waited_s = iter(_RETRY_PAUSES_S), iter(_BUSY_PAUSES_S), 0.0
        while True:
            answer = self._ask_once(dialect, prompt)
            if answer.accepted or answer.status in _REJECTIONS or answer.record.cause == STALLED:
                break
            if (pause_s := next(busy_pauses_s if answer.is_busy else failed_pauses_s, None)) is None:
                break
            pause_s = max(pause_s, answer.record.facts.get("retry_after_s", 0))
            if (waited_s := waited_s + pause_s) > LONGEST_RETRY_WAIT_S:
                break
            print(f"HTTP {answer.status} to a trial request; trying again in {pause_s:g} s", flush=True)
            sleep(pause_s)
        if refused := refusal(dialect.endpoint, answer.status, answer.record.error):
            raise refused
        if answer.record.cause == "connect":
            raise InputError(answer.record.error)
        return answer

    def _ask_once(self, dialect: Dialect, prompt: Prompt) -> _Answer:
        answer = _Answer(RequestRecord(0, 0, 0, self._output_tokens), reader=dialect.new_reader())
        ended: list[int] = []
        now_ns = monotonic_ns()
        self._pool.submit(
            Exchange(dialect.message(prompt, self._output_tokens, True), answer, now_ns, ended.append)
        )
        self._pool.watch(self._timeout_s)
        self._pool.loop.run(lambda: ended or monotonic_ns() - now_ns > 2e9 * self._timeout_s)
        if not ended:
            self._pool.abandon()
            raise TimeoutError(
                f"{dialect.endpoint.origin} sent no token for a short request (--stall-timeout)"
            )
        return answer


def _id_choices(server: ServerInfo, tokenizer: Tokenizer | None) -> list[int]:
    if tokenizer:
        size = min(tokenizer.vocab_size, server.vocab_size or tokenizer.vocab_size)
        return sorted(set(range(size)).difference(tokenizer.special_ids))
    if server.vocab_size and server.vocab_size < _BLIND_IDS.stop:
        return list(range(server.vocab_size // 8, server.vocab_size * 7 // 8))  # special ids sit at the ends
    return list(_BLIND_IDS)
