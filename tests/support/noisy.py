"""Simulated runs on a noisy machine, in virtual time, for measuring how often a warning is wrong.

The machine's speed wanders by 5% over a second, each 10 ms of it jitters with heavy tails, and it freezes every
five seconds for a time that is Pareto-distributed from 5 ms. All requests share that noise.
"""

import dataclasses
import functools
import heapq

import numpy as np

from profile_generation.store.recording import Recording

STEP_MS, PREFILL_MS, TOKENS, ROUNDS = 10.0, 30.0, 128, 3
WANDER, WANDER_MS, JITTER = 0.05, 1000, 0.1
FREEZES_PER_MS, LEAST_FREEZE_MS, FREEZE_TAIL = 1 / 5000, 5, 1.5


def wander(random, count, step_ms=STEP_MS):
    """Gaussian noise of spread 1 that forgets itself in `WANDER_MS`."""
    memory = np.exp(-np.arange(0, 5 * WANDER_MS, step_ms) / WANDER_MS)
    return np.convolve(random.normal(size=count + len(memory) - 1), memory / np.linalg.norm(memory), "valid")


def freezes_ms(random, count, step_ms=STEP_MS):
    """How long the machine stands still in each of `count` steps."""
    lengths_ms = LEAST_FREEZE_MS * (1 + random.pareto(FREEZE_TAIL, count))
    return lengths_ms * (random.random(count) < FREEZES_PER_MS * step_ms)


def on_machine(random, ideal_ms, slowdown=None, noise=1.0):
    """The times at which work is done that a quiet machine would do at `ideal_ms`.

    `slowdown` gives a factor for each share of the run, and `noise` scales the machine's own.
    """
    count = int(ideal_ms.max() / STEP_MS) + 1
    jitter = JITTER * random.standard_t(3, count).clip(-20, 20)
    steps_ms = STEP_MS * np.exp(noise * (WANDER * wander(random, count) + jitter))
    steps_ms *= slowdown(np.linspace(0, 1, count)) if slowdown else 1
    steps_ms += noise * freezes_ms(random, count)
    return np.interp(ideal_ms, STEP_MS * np.arange(count + 1), np.r_[0, steps_ms.cumsum()])


def from_times(times_ms, sessions=1, prompt_tokens=128):
    """A recording from a row for each request, which holds its start and then its tokens' times."""
    order = np.argsort(times_ms[:, 0], kind="stable")
    times_ns = (times_ms[order] * 1e6).astype(np.int64)
    same, tokens = np.ones(len(order), np.int64), times_ms.shape[1] - 1
    return Recording(
        start_ns=0,
        streamed=True,
        request_conversation=order,
        request_turn=same * 0,
        request_session=order % sessions,
        request_prompt_tokens=same * prompt_tokens,
        request_asked_tokens=same * tokens,
        request_start_ns=times_ns[:, 0],
        request_sent_ns=times_ns[:, 0],
        request_end_ns=times_ns[:, -1],
        request_outcome=same * 0,
        request_chunks=same * tokens,
        request_output_tokens=same * tokens,
        request_cause=np.full(len(order), ""),
        chunk_ns=times_ns[:, 1:].ravel(),
        chunk_tokens=np.ones(len(order) * tokens, np.int32),
        facts={},
        series={},
    )


def with_facts(recording, **facts):
    return dataclasses.replace(
        recording, facts=recording.facts | {k: np.ones(len(recording.ok)) * v for k, v in facts.items()}
    )


def apart(random, sessions, rounds=ROUNDS, tokens=TOKENS, spread=0.15, step_ms=STEP_MS):
    """Ideal times where each request has a speed of its own. With no `spread` they keep in step, as a batch."""
    own_ms = np.r_[0, PREFILL_MS + step_ms * np.arange(tokens)]
    times_ms = random.lognormal(0, spread, (rounds, sessions, 1)) * own_ms
    starts_ms = times_ms[:, :, -1:].cumsum(axis=0) - times_ms[:, :, -1:]
    return (starts_ms + times_ms).reshape(-1, tokens + 1)


@functools.cache
def chunked(sessions, prompts_a_step=1.0, rounds=ROUNDS, tokens=TOKENS):
    """Ideal times of a batch that reads prompts beside its decoding, so that ramp and drain run at other speeds."""
    rows = [[0.0] for _ in range(sessions)]
    waiting, running, now_ms, budget = list(rows), [], 0.0, 0.0
    while waiting or running:
        now_ms += STEP_MS + 0.1 * len(running) + (PREFILL_MS if waiting else 0)
        budget = budget + prompts_a_step if waiting else 0
        running, waiting, budget = running + waiting[: int(budget)], waiting[int(budget) :], budget % 1
        for row in running:
            row.append(now_ms)
            if len(row) > tokens and len(rows) < sessions * rounds:
                rows.append([now_ms])
                waiting.append(rows[-1])
        running = [row for row in running if len(row) <= tokens]
    return np.array(rows)


def queued(random, load, count, burstiness=1.0, slots=4, tokens=16):
    """An open loop at `load` times what its slots serve on this machine. Requests differ in speed by 25%."""
    own_ms = np.outer(random.lognormal(0, 0.25, count), PREFILL_MS + STEP_MS * np.arange(tokens))
    typical_ms = own_ms[:, -1].mean()
    speeds = np.exp(WANDER * wander(random, count, typical_ms / slots))
    own_ms = own_ms * speeds[:, None] + freezes_ms(random, count, typical_ms)[:, None]
    gaps = random.gamma(burstiness, size=count - 1)
    starts_ms = np.r_[0, gaps.cumsum()] / gaps.mean() * own_ms[:, -1].mean() / slots / load
    free_ms, admitted_ms = [0.0] * slots, []
    for start_ms, took_ms in zip(starts_ms.tolist(), own_ms[:, -1].tolist()):
        admitted_ms.append(max(start_ms, free_ms[0]))
        heapq.heapreplace(free_ms, admitted_ms[-1] + took_ms)
    recording = from_times(np.c_[starts_ms, np.array(admitted_ms)[:, None] + own_ms])
    return with_facts(recording, queue_ms=admitted_ms - starts_ms)
