"""An engine with known costs and rules, run one step at a time, as the truth that `predict` must find."""

import math
import random
from dataclasses import dataclass

from tests.support.recordings import recording, request


@dataclass(frozen=True)
class Truth:
    step_ms: float = 10.0
    sequence_ms: float = 0.3
    context_token_ms: float = 0.002
    prompt_token_ms: float = 0.06
    request_ms: float = 2.0
    #: For each of prompts × longest, in place of `prompt_token_ms`.
    padded: bool = False
    mixed: bool = True
    token_budget: float = math.inf
    company_steps: int = 0
    max_sequences: float = math.inf
    cache_tokens: float = math.inf
    #: Otherwise a request reserves its whole length.
    preempts: bool = False
    #: Each step's time is off by up to this share.
    jitter: float = 0.0


@dataclass(eq=False)
class _Request:
    start_ms: float
    session: int
    prompt: int
    output: int
    unread: int
    times_ms: list

    @property
    def held(self):
        return self.prompt + len(self.times_ms)


def run_steps(truth, shapes, concurrency=None, starts_ms=None):
    """The recording of (prompt, output) pairs, sent in a closed loop or at `starts_ms`."""
    chance, unsent, everyone = random.Random(0), list(shapes), []
    coming, waiting, running = [], [], []

    def send(at_ms, session):
        if unsent:
            prompt, output = unsent.pop(0)
            everyone.append(_Request(at_ms, session, prompt, output, prompt, []))
            coming.append(everyone[-1])

    def need(batch):
        return sum(each.held if truth.preempts else each.prompt + each.output for each in batch)

    for session, at_ms in enumerate(starts_ms or [0.0] * concurrency):
        send(at_ms, session)
    now_ms = waited = 0
    while coming or waiting or running:
        if not (waiting or running):
            now_ms = max(now_ms, coming[0].start_ms + truth.request_ms)
        while coming and coming[0].start_ms + truth.request_ms <= now_ms:
            waiting.append(coming.pop(0))
        preempted = False
        while len(running) > 1 and need(running) > truth.cache_tokens:
            waiting.insert(0, running.pop())
            waiting[0].unread, preempted = waiting[0].held, True

        decoding = [each for each in running if not each.unread]
        reading = [each for each in running if each.unread]
        room = truth.token_budget - truth.mixed * len(decoding)
        wanted = len(decoding) * (1 - (waited + 1) / truth.company_steps) if truth.company_steps else 0
        patient = truth.company_steps and decoding and not reading
        if not (preempted or (patient and (not waited or len(waiting) < math.floor(wanted + 1e-9)))):
            while (
                waiting and sum(each.unread for each in reading) < room and len(running) < truth.max_sequences
            ):
                if running and need([*running, waiting[0]]) > truth.cache_tokens:
                    break
                reading.append(waiting.pop(0))
                running.append(reading[-1])
        parts = []
        for each in reading:
            parts.append(min(each.unread, room - sum(parts)))
            each.unread -= parts[-1]
        if reading and not truth.mixed:
            decoding = []
        waited = 0 if reading else waited + 1

        tokens = len(parts) * max(parts, default=0) if truth.padded else sum(parts)
        step_ms = truth.step_ms + truth.prompt_token_ms * tokens
        step_ms += sum(truth.sequence_ms + truth.context_token_ms * each.held for each in decoding)
        now_ms += step_ms * (1 + chance.uniform(-truth.jitter, truth.jitter))
        for each in [*decoding, *(each for each in reading if not each.unread)]:
            each.times_ms.append(now_ms)
            if len(each.times_ms) == each.output:
                running.remove(each)
                if not starts_ms:
                    send(now_ms, each.session)
    return recording(
        *(
            request(
                each.start_ms, each.times_ms, prompt_tokens=each.prompt, conversation=n, session=each.session
            )
            for n, each in enumerate(everyone)
        )
    )


def varied_shapes(count, seed=0, longest=400):
    chance = random.Random(seed)
    return [(chance.randint(16, longest), chance.randint(4, 40)) for _ in range(count)]
