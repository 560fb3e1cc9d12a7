"""Draws requests from a data set by the rules of lmdeploy's profile_throughput.py."""

from __future__ import annotations

import itertools
import random
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from profile_generation.checkpoint.tokenizer import Tokenizer
from profile_generation.errors import UsageError
from profile_generation.settings.settings import Settings
from profile_generation.workload.dataset import Dataset, DatasetTurn, Ids, Origin
from profile_generation.workload.datasets.bodies import beyond_text
from profile_generation.workload.datasets.fields import NO_REPLY, count_turns, peek_roles, texts_of
from profile_generation.workload.datasets.origins import Origins
from profile_generation.workload.datasets.rows import Rows, by_reason

FEWEST_TOKENS = 4
#: A prompt and its reply may together pass --max-prompt-tokens by this much: 2,048 by default.
REPLY_ALLOWANCE_TOKENS = 1024
DEFAULT_OUTPUT_TOKENS = 128
_BATCH_ROWS = 256
_NAMES_SHOWN = 8
#: More characters than any tokenizer's average token holds. Texts are cut by it before they are tokenized.
_MOST_CHARACTERS_A_TOKEN = 256


def shuffled_rows(rows: Rows, seed: int, skipped: Counter[str]) -> Iterator[tuple[int, Any]]:
    """The usable rows, each after its number, in the order that upstream's shuffle gives for this seed."""
    places, turns = array("q"), bytearray()
    for offset, length, row in rows.scan(peek_roles):
        places.extend((offset, length))
        turns.append(min(count_turns(row), 2))
    # A reply is required only where most rows have one.
    fewest = 2 if turns.count(2) >= turns.count(1) else 1
    skipped += Counter({"without a prompt": turns.count(0), "without a reply": turns.count(1) * (fewest - 1)})
    order = array("q", (index for index, count in enumerate(turns) if count >= fewest))
    random.Random(seed).shuffle(order)
    for index in order:
        yield index + 1, rows.read(places[2 * index], places[2 * index + 1])


def sample(rows: Rows, settings: Settings, tokenizer: Tokenizer, wanted: int) -> Dataset:
    s, dataset = settings, Dataset()
    skipped: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    origins, shuffled = Origins(s), shuffled_rows(rows, s.seed or 0, skipped)
    candidates = ((texts_of(row), beyond_text(row), origins.of(number, row)) for number, row in shuffled)
    guessed = 0
    while drawn := list(itertools.islice(candidates, min(_BATCH_ROWS, wanted - len(dataset.rows)))):
        batch = [texts[: 2 * s.turns] for texts, _, _ in drawn]
        longest = (s.max_prompt_tokens + REPLY_ALLOWANCE_TOKENS) * _MOST_CHARACTERS_A_TOKEN
        encoded = iter(tokenizer.encode_batch([text[:longest] for texts in batch for text in texts]))
        for texts, (_, unsent, origin) in zip(batch, drawn):
            row, fault = _usable_turns(s, texts, [next(encoded) for _ in texts], origin)
            if row:
                dataset.rows.append(row)
                dropped.update(unsent)
                guessed += 0 if _has_replies(texts) or s.sharegpt_output_len else len(row)
            else:
                skipped[fault] += 1
    if not dataset.rows:
        raise _nothing_usable(s, skipped)
    if skipped:
        message = f"{s.dataset}: skipped {skipped.total():,} rows: {by_reason(skipped)}."
        dataset.warnings.append(("rows_skipped", message))
    if dropped:
        message = (
            f"{s.dataset}: only the text of each turn is sent, without {listed_fields(dropped)}. "
            "To send each row as it is written, use --dataset-name requests."
        )
        dataset.warnings.append(("fields_dropped", message))
    if guessed:
        message = (
            f"{guessed:,} prompts of {s.dataset} have no reply to give their output length, so they ask for "
            f"{DEFAULT_OUTPUT_TOKENS} tokens. Choose a length with --output-len."
        )
        dataset.warnings.append(("default_output_length", message))
    if s.turns > 1 and all(len(row) == 1 for row in dataset.rows):
        raise UsageError(f"--turns {s.turns}: no conversation drawn from {s.dataset} has a second turn.")
    return dataset


def listed_fields(rows_with: Counter[str]) -> str:
    """The commonest names, each with its count of rows."""
    counts = sorted(rows_with.items(), key=lambda each: (-each[1], each[0]))
    names = [f"{name:.60} ({count:,} row{'s' if count > 1 else ''})" for name, count in counts[:_NAMES_SHOWN]]
    return ", ".join(names) + (f" and {len(counts) - len(names):,} more" if len(counts) > len(names) else "")


def _has_replies(texts: list[str]) -> bool:
    return len(texts) > 1 and texts[1] is not NO_REPLY


def _usable_turns(
    s: Settings, texts: list[str], ids: list[list[int]], origin: Origin
) -> tuple[list[DatasetTurn], str]:
    """The turns before the first that is unfit, and that one's fault."""
    row: list[DatasetTurn] = []
    for at in range(0, max(len(texts) - 1, 1), 2):
        prompt = ids[at] if texts[at].strip() else []
        output = s.sharegpt_output_len or (len(ids[at + 1]) if _has_replies(texts) else DEFAULT_OUTPUT_TOKENS)
        # Only the first turn has a least length: a later one may well be one word.
        if fault := _fault(s, len(prompt), output, 1 if row else FEWEST_TOKENS):
            return row, fault
        text = texts[at].encode(errors="replace").decode()
        row.append(DatasetTurn(text, array("i", prompt), output, origin=origin))
    return row, ""


def _fault(s: Settings, prompt: int, output: int, fewest: int) -> str:
    most = s.max_prompt_tokens + REPLY_ALLOWANCE_TOKENS
    if prompt < fewest:
        return f"with a prompt under {fewest} tokens" if prompt else "with an empty prompt"
    if output < fewest:
        return f"with a reply under {fewest} tokens"
    if prompt > s.max_prompt_tokens:
        return f"with a prompt over {s.max_prompt_tokens:,} tokens (--max-prompt-tokens)"
    if prompt + output > most and not s.sharegpt_output_len:
        return f"with prompt and reply over {most:,} tokens"
    return ""


def _nothing_usable(s: Settings, skipped: Counter[str]) -> UsageError:
    return UsageError(
        f"{s.dataset} has no usable row: {by_reason(skipped) or 'it is empty'}. A row needs 'conversations', "
        f"'messages', 'instruction' or 'prompt', of {FEWEST_TOKENS} to {s.max_prompt_tokens:,} tokens."
    )


def running_text(rows: Rows, path: str, tokenizer: Tokenizer, wanted_tokens: int) -> Ids:
    """The tokens of a file's texts, from its top, until there are enough."""
    parts: list[Ids] = []
    pending, found = "", 0
    for _, _, row in rows.scan():
        pending += "".join(text + "\n" for text in texts_of(row) if text.strip())
        while len(pending) > 1 << 16 and found < wanted_tokens:
            cut = pending.rfind(" ", 1, 1 << 16) % (1 << 16)
            parts.append(np.array(tokenizer.encode(pending[:cut]), np.int32))
            pending, found = pending[cut:], found + len(parts[-1])
        if found >= wanted_tokens:
            break
    ids = np.concatenate([*parts, np.array(tokenizer.encode(pending[: 1 << 16]), np.int32)])
    ids = ids[~np.isin(ids, tokenizer.special_ids)]
    if not len(ids):
        raise UsageError(f"{path} holds no text to cut prompts from. Give prose, prompts or conversations.")
    return ids
