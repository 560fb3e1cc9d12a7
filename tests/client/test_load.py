"""The load that the client offers, as a server sees it."""

import itertools
import resource
import subprocess
import sys
import threading
import time
import tracemalloc

import pytest

from profile_generation.client.transport.clock import Clock
from profile_generation.protocol.plan import Conversation, Plan, Prompt, Sequel, Turn
from profile_generation.protocol.recorder import CANCELLED, OK, Recorder
from tests.support.command import measure
from tests.support.scripted_server import (
    DONE,
    HANG_UP,
    MODEL,
    TEMPLATE_TOKENS,
    ScriptedServer,
    Whole,
    driver_for,
    event,
    plain,
    prompt,
    run,
    text,
    usage,
)
from tests.support.tiny_model import tiny_model


def causes(recorder):
    return [record.cause for record in recorder.done]


def single(tokens=5, start_s=None, text=None, **turn):
    return Conversation([Turn(Prompt([1000] * 10, text), tokens, **turn)], start_s)


@pytest.mark.parametrize("processes", [1, 3])
def test_the_server_sees_every_stream_at_once(processes):
    together = threading.Barrier(200, timeout=120)

    def script(seen):
        together.wait()
        return plain(seen)

    with ScriptedServer(script) as server, driver_for(server.url, client_processes=processes) as driver:
        done = run(driver, 400, 200).done
    assert [(r.conversation, r.outcome, r.tokens) for r in done] == [(n, OK, 5) for n in range(400)]
    assert {record.session for record in done} == set(range(200))
    assert len({seen.port for seen in server.measured}) == sum("connect_ms" in r.facts for r in done) < 400


def test_a_slot_refills_as_soon_as_it_frees():
    others_done = threading.Event()

    def script(seen):
        if seen.asked == 9:
            assert others_done.wait(60)
        elif len(server.measured) == 11:
            others_done.set()
        return plain(seen)

    with ScriptedServer(script) as server, driver_for(server.url) as driver:
        done = run(driver, [single(9)] + [single()] * 10, 2).done
    assert [(record.session, record.outcome) for record in done] == [(0, OK)] + [(1, OK)] * 10


@pytest.mark.parametrize("processes", [1, 2])
def test_an_open_loop_counts_from_its_deadlines(processes):
    with ScriptedServer() as server, driver_for(server.url, client_processes=processes) as driver:
        recorder = run(driver, [single(start_s=n / 1000) for n in range(200)], 200)
    assert [r.start_ns - recorder.start_ns for r in recorder.done] == [n * 10**6 for n in range(200)]
    assert all(record.outcome == OK and record.sent_ns > record.start_ns for record in recorder.done)


def test_waiting_for_a_capped_slot_is_latency_but_no_delay_of_ours():
    with ScriptedServer(lambda seen: plain(seen, 0.02)) as server, driver_for(server.url) as driver:
        *_, before, last = run(driver, [single(start_s=n / 1000) for n in range(4)], 1).done
    assert last.sent_ns - last.start_ns > 0.29e9
    assert last.facts["send_delay_ms"] == (last.sent_ns - before.end_ns) / 1e6


def test_stagger_duration_and_think_time():
    with ScriptedServer(lambda seen: plain(seen, 0.01)) as server, driver_for(server.url) as driver:
        staggered = run(driver, 4, 4, stagger_s=0.2)
        timed = run(driver, 1000, 2, duration_s=0.2)
        first, second = run(driver, [Conversation([*single().turns, *single(think_s=0.1).turns])]).done
    assert all(r.sent_ns - staggered.start_ns >= r.session * 0.05e9 for r in staggered.done)
    assert 2 <= len(timed.done) <= 8
    assert second.start_ns - first.end_ns >= 0.1e9


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_later_turn_carries_the_real_reply(api):
    with ScriptedServer() as server, driver_for(server.url, api=api) as driver:
        turns = [Turn(Prompt(prompt(driver, 50)), 20), Turn(Prompt(prompt(driver, 10)), 3, continues=True)]
        first, second = run(driver, [Conversation(turns)]).done
    template = 2 * TEMPLATE_TOKENS if api == "chat" else 0
    assert (first.prompt_tokens, second.prompt_tokens) == (50, 80 + template)
    body, reply = server.measured[1].body, "".join(f" r{n}" for n in range(20))
    assert (
        body["messages"][1] == {"role": "assistant", "content": reply}
        if template
        else reply in body["prompt"]
    )


def test_a_child_process_carries_the_reply_as_ids():
    flags = {"tokenizer": tiny_model(), "client_processes": 2}
    with ScriptedServer() as server, driver_for(server.url, **flags) as driver:
        run(driver, [Conversation([Turn(Prompt([7, 8]), 3), Turn(Prompt([9]), 3, continues=True)])])
    ids = server.measured[1].body["prompt"]
    assert (ids[:2], ids[-1], len(ids)) == ([7, 8], 9, 3 + len(" r0 r1 r2") - 3)


def test_a_failed_turn_ends_only_its_conversation():
    def script(seen):
        return Whole(503, {"error": {"message": "busy"}}) if seen.asked == 4 else plain(seen)

    talks = [
        Conversation([Turn(Prompt([1]), tokens), Turn(Prompt([2]), 3, continues=True)]) for tokens in (4, 5)
    ]
    with ScriptedServer(script) as server, driver_for(server.url) as driver:
        done = run(driver, talks).done
    assert [(r.conversation, r.error) for r in done] == [(0, "HTTP 503: busy"), (1, ""), (1, "")]
    assert len(server.measured) == 3


def test_cancel_text_and_no_streaming():
    with ScriptedServer(lambda seen: plain(seen, 0.001)) as server, driver_for(server.url) as driver:
        (cancelled,) = run(driver, [single(500, cancel_after_tokens=3)]).done
        (whole,) = run(driver, [single(text="two words")], stream=False).done
    assert (cancelled.outcome, cancelled.tokens) == (CANCELLED, 3)
    assert (whole.outcome, whole.prompt_tokens, whole.tokens, len(whole.times_ns)) == (OK, 2, 5, 1)
    assert "stream_options" not in server.measured[1].body


@pytest.mark.parametrize(("cancel_after", "outcome", "tokens"), [(6, OK, 8), (3, CANCELLED, 4)])
def test_a_request_that_got_all_its_tokens_is_not_cancelled(cancel_after, outcome, tokens):
    four = event(choices=[{"text": "a b c d", "token_ids": [1, 2, 3, 4]}])
    with ScriptedServer(lambda _: [four, four, usage(8), DONE]) as server, driver_for(server.url) as driver:
        (record,) = run(driver, [single(8, cancel_after_tokens=cancel_after)]).done
    assert (record.outcome, record.tokens) == (outcome, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("first", [text(), b": no token yet\n\n"])
def test_a_silent_request_fails_alone(first, processes):
    def script(seen):
        silent = [first, *[0.1, b": keep-alive\n\n"] * 600]
        return {3: silent, 4: [text() * 4, DONE, 60]}.get(seen.asked) or plain(seen)

    with ScriptedServer(script) as server, driver_for(server.url, client_processes=processes) as driver:
        driver.load.stall_timeout_s = 1.0  # after the trial, which a busy machine may slow down
        recorder = run(driver, [Conversation(single(3).turns + single(5).turns), single(4)], 2)
    assert causes(recorder) == ["stalled", "", ""]
    assert "--stall-timeout" in recorder.done[0].error


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_request_that_waits_behind_another_has_not_stalled(processes):
    def script(seen):
        return [3.0, *plain(seen)] if seen.asked == 4 else plain(seen, 0.1 * (seen.asked == 30))

    with ScriptedServer(script) as server, driver_for(server.url, client_processes=processes) as driver:
        driver.load.stall_timeout_s = 1.2
        assert causes(run(driver, [single(30), single(4)], 2)) == ["", ""]


@pytest.mark.parametrize("flags", [{}, {"api": "chat"}, {"client_processes": 2}])
def test_a_timed_plan_goes_on_with_new_prompts_of_the_same_length(flags):
    with ScriptedServer() as server, driver_for(server.url, **flags) as driver:
        prepared = [Conversation([Turn(Prompt(prompt(driver, 30, n)), 5)]) for n in range(2)]
        done = run(driver, prepared, 2, sequel=Sequel(12, alphabet=prompt(driver, 20))).done
        sent = server.seen[-12:]
    assert [(each.conversation, each.outcome) for each in done] == [(n, OK) for n in range(12)]
    assert len({str(each.body.get("prompt") or each.body["messages"]) for each in sent}) == 12
    assert {each.prompt_tokens for each in sent} == {30}


def test_a_server_that_closes_after_every_stream_costs_no_failure_and_no_resend():
    with ScriptedServer(closes=True) as server, driver_for(server.url) as driver:
        done = run(driver, 12, 3).done
    assert all(r.outcome == OK and "connect_ms" in r.facts and "resent" not in r.facts for r in done)


def test_a_resend_goes_on_a_new_connection_where_only_refusals_keep_theirs_open():
    numbers = itertools.count()

    def script(seen):
        return plain(seen, 0.001) if next(numbers) % 5 else Whole(429)

    with ScriptedServer(script) as server, driver_for(server.url) as driver:
        server.closes = True
        assert sorted(causes(run(driver, 200, 8))) == [""] * 160 + ["http_429"] * 40


def test_one_resend_when_a_reused_connection_closes_before_any_reply():
    answers = iter([plain, None, plain, None, None, lambda _: [text(), HANG_UP], None])

    def script(seen):
        answer = next(answers)
        return answer(seen) if answer else HANG_UP

    with ScriptedServer(script) as server, driver_for(server.url) as driver:
        recorder = run(driver, 5)
    assert causes(recorder) == ["", "", "connection_closed", "broken_stream", "connection_closed"]
    assert ["resent" in record.facts for record in recorder.done] == [False, True, True, False, False]


def test_a_server_that_is_gone_fails_every_request_by_name():
    with ScriptedServer() as server, driver_for(server.url) as driver:
        server.__exit__()
        assert causes(run(driver, 2000, 2)) == ["connect"] * 2000


def test_a_prompt_larger_than_the_socket_buffer():
    with ScriptedServer() as server, driver_for(server.url) as driver:
        (record,) = run(driver, [Conversation([Turn(Prompt([20_000] * 1_500_000), 3)])]).done
    assert (record.outcome, record.prompt_tokens) == (OK, 1_500_000)


def test_memory_does_not_grow_with_the_bytes():
    chunk = text("x" * 100_000)
    script = [*[chunk] * 400, usage(400), DONE]
    with ScriptedServer(lambda _: script) as server, driver_for(server.url) as driver:
        tracemalloc.start()
        (record,) = run(driver, [single(400)]).done
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (record.outcome, record.tokens) == (OK, 400)
    assert peak_bytes < 400 * len(chunk) / 10


class HoldingClock(Clock):
    """Holds the client up once, between its wait and its reads, in the first round where `when()` is true."""

    when = hold = None

    def step_ns(self, now_ns):
        if self.when and self.when():
            self.when = None
            self.hold()
        return super().step_ns(now_ns)


def late_read(**clock_options):
    """One token that is read 0.3 s after it was written. Returns its record and the time of the write."""
    clock, sent, written = HoldingClock(**clock_options), threading.Event(), []

    def script(_):
        yield text(finish_reason="length")
        written.append(time.monotonic_ns())
        sent.set()

    with ScriptedServer(script) as server, driver_for(server.url, clock=clock) as driver:
        clock.when, clock.hold = lambda: server.measured, lambda: (sent.wait(60), time.sleep(0.3))
        return run(driver, [single(1)]).done[0], written[0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps TCP")
def test_a_late_read_does_not_move_the_kernels_stamp():
    record, written_ns = late_read()
    # The end of the message may share the read, and its stamp.
    assert record.sent_ns < record.times_ns[0] <= record.end_ns
    assert record.facts["client_lag_ms"] > 100
    assert abs(record.times_ns[0] - written_ns) < 0.2e9
    assert record.facts["unstamped_reads"] == 0


def test_without_kernel_stamps_the_lag_is_in_the_time_and_that_is_recorded():
    record, written_ns = late_read(kernel_stamps=False)
    assert record.times_ns[0] - written_ns >= 0.3e9
    assert record.facts["client_lag_ms"] >= 300
    assert record.facts["unstamped_reads"] == record.facts["reads"]


@pytest.mark.parametrize("step_s", [3600, -3600])
def test_a_step_of_the_wall_clock_is_noted_and_moves_no_token(step_s):
    stepped_ns = [0]

    def script(seen):
        for n, step in enumerate(plain(seen, 0.02)):
            stepped_ns[0] = step_s * 10**9 if n > 4 else 0
            yield step

    clock = Clock(lambda: time.time_ns() + stepped_ns[0])
    with ScriptedServer(script) as server, driver_for(server.url, clock=clock) as driver:
        recorder = run(driver, 1)
    times = [recorder.start_ns, *recorder.done[0].times_ns, time.monotonic_ns()]
    assert all(earlier < later for earlier, later in itertools.pairwise(times))
    assert [round(value / 1000) for _, value in recorder.series["clock_step_ms"]] == [step_s]


@pytest.mark.slow
@pytest.mark.parametrize(("hard", "status"), [(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 0), (100, 2)])
def test_the_limit_on_open_files_is_raised_or_named(tmp_path, monkeypatch, hard, status):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))

    real_run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **options: real_run(*a, **options, preexec_fn=limit))
    with ScriptedServer() as server:
        done = measure(tmp_path, MODEL, "--url", server.url, "-c", 150, "-pt", 4, "-ct", 3, "-tr", 1, "-w", 0)
    assert done.status == status, done.output
    assert "ulimit -Hn" in done.output if status else done.points[0]["metrics"]["requests_ok"] == 150


def test_a_token_that_waits_to_be_read_or_parsed_is_no_stall():
    held, written = threading.Event(), threading.Event()

    def script(_):
        yield text()
        assert held.wait(60)
        yield text() * 4 + text("", "length") + DONE
        written.set()

    clock, recorder = HoldingClock(), Recorder()
    with ScriptedServer(script) as server, driver_for(server.url, clock=clock) as driver:
        driver.load.stall_timeout_s = 0.2
        clock.when = lambda: any(record.tokens for record in recorder.in_flight)
        clock.hold = lambda: (held.set(), written.wait(60), time.sleep(0.2))
        driver.run(Plan([single()], 1), recorder)
    assert causes(recorder) == [""]
