"""The two drivers, each with the same scripted engine."""

import asyncio
import contextlib
import time
import weakref

import numpy as np
import pytest

from profile_generation.protocol.messages import LoadEngine
from profile_generation.protocol.plan import Conversation, Plan, Prompt, Turn
from profile_generation.protocol.recorder import CANCELLED, OK, Recorder
from profile_generation.worker.tasks import TaskDriver
from profile_generation.worker.threads import ThreadDriver

WAIT = object()


class Scripted:
    """Streams what `script(request)` yields; WAIT lets other sessions go on."""

    def __init__(self, script):
        self.script = script

    def stream_infer(self, request):
        for item in self.script(request):
            if item is WAIT:
                time.sleep(0.002)
            else:
                yield item


class AsyncScripted(Scripted):
    async def stream_infer(self, request):
        for item in self.script(request):
            if item is WAIT:
                await asyncio.sleep(0.002)
            else:
                yield item


@pytest.fixture(params=["threads", "tasks"])
def run(request):
    loop = asyncio.new_event_loop()

    def run(script, plan, stall_timeout_s=900, **methods):
        load, recorder = LoadEngine("x", "m", {}, stall_timeout_s=stall_timeout_s), Recorder()
        engine = (Scripted if request.param == "threads" else AsyncScripted)(script)
        vars(engine).update(methods)
        driver = (
            ThreadDriver(engine, load, False)
            if request.param == "threads"
            else TaskDriver(engine, load, False, loop)
        )
        run.start_ns, run.recorder = driver.run(plan, recorder), recorder
        return sorted(recorder.done, key=lambda record: (record.conversation, record.turn))

    yield run
    loop.close()


def singles(count, concurrency=1, tokens=4, **options):
    return Plan([Conversation([Turn(Prompt([n + 1]), tokens)]) for n in range(count)], concurrency, **options)


def exact(request):
    return [[7]] * request.max_new_tokens


def test_counts_and_ids_in_any_mix(run):
    (record,) = run(lambda _: [0, [], 1, [5], (5, 6), np.int64(2), np.array([1, 2, 3])], singles(1, tokens=9))
    assert (record.outcome, record.tokens, len(record.times_ns)) == (OK, 9, 5)
    assert list(record.big_chunks) == [2, 2, 3, 2, 4, 3]


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([], "no_output"),
        ([3], "short_output"),
        ([5], ""),
        (iter(lambda: 1, None), "long_output"),
        *(([item], "unknown_output") for item in ("four", 4.0, -4, True, None, ["a", "b", "c", "d"])),
    ],
)
def test_lengths_and_outputs_are_checked(run, items, cause):
    assert [record.cause for record in run(lambda _: items, singles(1))] == [cause]


def test_sessions_are_in_flight_together(run):
    begun = set()

    def script(request):
        begun.add(request.session)
        while len(begun) < 20:
            yield WAIT
        yield 4

    assert [record.session for record in run(script, singles(20, 20))] == list(range(20))


@pytest.mark.slow
def test_a_slot_refills_while_another_is_busy(run):
    served = []

    def script(request):
        while request.id == 0 and len(served) < 10:
            yield WAIT
        served.append(request.id)
        yield 4

    assert [record.session for record in run(script, singles(11, 2))] == [0] + [1] * 10


def test_latency_counts_from_the_schedule_even_behind_a_cap(run):
    plan = Plan([Conversation([Turn(Prompt([1]), 4)], start_s=n * 0.001) for n in range(6)], 1)
    records = run(lambda _: [WAIT] * 5 + [4], plan)
    assert [record.start_ns - run.start_ns for record in records] == [n * 1_000_000 for n in range(6)]
    assert records[-1].sent_ns - records[-1].start_ns >= 40_000_000


def test_stagger_delays_slots_and_duration_ends_the_plan(run):
    assert run(exact, singles(2, 2, stagger_s=0.1))[1].start_ns - run.start_ns >= 49_000_000
    assert len(run(lambda _: [WAIT] * 5 + [4], singles(500, duration_s=0.05))) <= 6


def test_a_later_turn_carries_the_real_reply_and_a_failed_one_ends_the_chain(run):
    prompts = []

    def script(request):
        prompts.append(request.prompt_ids)
        return [[8], [9]] if request.id < 2 else []

    turns = [Turn(Prompt([n]), 2, continues=n > 1, think_s=0.02) for n in (1, 2, 3, 4)]
    first, second, _ = run(script, Plan([Conversation(turns)], 1))
    assert prompts == [[1], [1, 8, 9, 2], [1, 8, 9, 2, 8, 9, 3]]
    assert second.start_ns - first.end_ns >= 19_000_000 and second.prompt_tokens == 4


def test_a_cancelled_request_stops_in_the_engine(run):
    made = []

    def script(_):
        for n in range(9):
            made.append(n)
            yield 1

    (record,) = run(script, Plan([Conversation([Turn(Prompt([1]), 9, cancel_after_tokens=3)])], 1))
    assert (record.outcome, len(made)) == (CANCELLED, 3)


@pytest.mark.parametrize(("cancel_after", "outcome", "tokens"), [(6, OK, 8), (3, CANCELLED, 4)])
def test_a_request_that_got_all_its_tokens_is_not_cancelled(run, cancel_after, outcome, tokens):
    plan = Plan([Conversation([Turn(Prompt([1]), 8, cancel_after_tokens=cancel_after)])], 1)
    assert [(record.outcome, record.tokens) for record in run(lambda _: [4, 4], plan)] == [(outcome, tokens)]


def test_text_is_tokenized_and_decoded_inside_the_request(run):
    decoded = []
    plan = Plan([Conversation([Turn(Prompt([1], "abcd"), 3)])], 1, detokenize=True)
    (record,) = run(exact, plan, encode=lambda text: list(text.encode()), decode=decoded.append)
    assert (record.prompt_tokens, decoded) == (4, [[7], [7, 7], [7, 7, 7]])


#: A busy machine can add these series to any run.
PAUSES = {"loop_lag_ms", "gc_pause_ms"}


def test_facts_and_memory_are_kept_and_a_broken_memory_call_costs_nothing_else(run):
    def script(request):
        request.report(queue_ms=3, note="text")
        return [4]

    (record,) = run(script, singles(1), memory=lambda: {"kv_used_bytes": 5, "unknown": None})
    assert record.facts == {"queue_ms": 3} and set(run.recorder.series) - PAUSES == {"kv_used_bytes"}
    assert run(exact, singles(1), memory=lambda: 1 / 0)[0].outcome == OK


def test_a_long_conversation_holds_only_its_latest_history(run):
    sent, alive = [], []

    def script(request):
        sent.append(weakref.ref(request))
        alive.append(sum(each() is not None for each in sent))
        return [4]

    records = run(script, Plan([Conversation([Turn(Prompt([1]), 4, continues=True)] * 30)], 1))
    assert max(alive) <= 2 and records[-1].prompt_tokens == 29 * 5 + 1
    assert [record.facts.get("reply_synthetic") for record in records] == [1] * 29 + [None]


@pytest.mark.parametrize("tokens", [0, 2])
def test_a_silent_request_fails_alone_and_its_session_goes_on(run, tokens):
    begun = []

    def script(request):
        begun.append(request.id)
        if request.id == 1:
            yield from [1] * tokens
            while len(begun) < 3:
                yield WAIT
        yield 4

    records = run(script, singles(3), stall_timeout_s=0.5)
    assert [(each.cause, each.tokens) for each in records] == [("", 4), ("stalled", tokens), ("", 4)]
    assert not run.recorder.in_flight


def test_a_task_that_ignores_its_cancel_is_left_behind():
    class Deaf:
        async def stream_infer(self, request):
            while request.id == 0 and not recorder.done:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.01)
            yield 4

    recorder, load = Recorder(), LoadEngine("x", "m", {}, stall_timeout_s=0.4)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        TaskDriver(Deaf(), load, False, loop).run(singles(2), recorder)
        loop.run_until_complete(asyncio.sleep(0.05))
    assert [(each.cause, each.tokens) for each in recorder.done] == [("stalled", 0), ("", 4)]
