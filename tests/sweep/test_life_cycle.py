"""A job's life cycle: the events that a runner emits, and what the tracker makes of scripted ones."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from profile_generation.errors import UsageError
from profile_generation.placement.relay import Relay
from profile_generation.store.schema.placement import Placement
from profile_generation.store.schema.run import Repeat
from profile_generation.supervise import point_runner
from profile_generation.supervise.job import Finished, Job, Measured, Outcome, Phase, Released, Started
from profile_generation.sweep.tracker import JobTracker
from profile_generation.system import interrupts


def job(name, repeat=0, **flags):
    settings = SimpleNamespace(**{"torch_trace": False, "reuse_engine": False, **flags})
    return Job(SimpleNamespace(id=name, settings=settings), repeat, {}, folder=None)


def outcome(status="ok", **more):
    return Outcome(Repeat(index=0, status=status), **more)


class ScriptedRunner(point_runner.PointRunner):
    """Notes each step in place of taking it."""

    def __init__(self, status):
        super().__init__()
        self.status, self.steps = status, []

    def _outcome(self, job, emit):
        self._engine = SimpleNamespace(
            monitor=SimpleNamespace(alive=True), close=lambda: self.steps.append("close")
        )
        self.steps.append("measure")
        return outcome(self.status)

    def _add_torch_trace(self, job, repeat, emit):
        self.steps.append("trace")

    def emit(self, event):
        self.steps.append(type(event).__name__)
        return True


@pytest.mark.parametrize(
    ("flags", "status", "steps"),
    [
        ({}, "ok", "Finished close"),
        ({"torch_trace": True}, "ok", "Measured trace Finished close"),
        ({"torch_trace": True}, "partial", "Measured trace Finished close"),
        ({"torch_trace": True}, "crashed", "Finished close"),
        ({"torch_trace": True, "repeat": 1}, "ok", "Finished close"),
        ({"reuse_engine": True}, "ok", "Finished"),
        ({"reuse_engine": True}, "partial", "Finished close"),
    ],
)
def test_an_outcome_is_handed_over_before_the_torch_trace_and_before_the_engine_ends(flags, status, steps):
    runner = ScriptedRunner(status)
    runner.run(job("a", **flags), Started(), runner.emit)

    assert runner.steps == ["Started", "measure", *steps.split(), "Released"]


def test_an_outcome_says_where_it_ran_and_a_refused_job_does_nothing():
    runner, events, place = ScriptedRunner("ok"), [], Placement(gpus=["GPU-1"])
    runner.run(job("a"), Started(place), lambda event: False)
    assert runner.steps == []

    runner.run(job("a"), Started(place), lambda event: events.append(event) or True)
    assert events[1].outcome.repeat.placement == place


class ScriptedSweep:
    """Notes what it is given. Like the real one, it ends at bad input unless an engine has loaded."""

    def __init__(self, command="sweep", refuses=""):
        self.run, self.calls, self.saved = SimpleNamespace(command=command), [], {}
        self._refuses, self._has_loaded = refuses, False
        bar = SimpleNamespace(phase=lambda name, *_: self.calls.append(name), close=lambda: None)
        self.display = SimpleNamespace(watch=lambda point, repeat: bar)

    def add(self, spec):
        return self.saved.get(spec.id)

    def begin(self, job):
        return job.spec.id not in self._refuses

    def record(self, job, outcome):
        self.saved[job.spec.id] = outcome.repeat
        self.calls.append(f"record {job.spec.id}")

    def finish(self, job, outcome):
        self.saved[job.spec.id] = outcome.repeat
        self.calls.append(f"finish {job.spec.id}")
        if outcome.bad_input and not self._has_loaded:
            raise UsageError("bad input")
        self._has_loaded = True


def play(sweep, *script):
    """Gives the tracker of the jobs a, b and c each pair of a job's name and an event."""
    tracker = JobTracker(sweep, [job(name) for name in "abc"])
    for name, event in script:
        tracker.handle(job(name), event)
    return tracker


def test_outcomes_are_saved_as_they_come():
    sweep = ScriptedSweep()
    play(
        sweep,
        ("a", Started()),
        ("b", Started()),
        ("b", Measured(outcome())),
        ("b", Phase("tracing")),
        ("b", Finished(outcome())),
        ("a", Finished(outcome())),
    )

    assert sweep.calls == ["record b", "tracing", "finish b", "finish a"]


def test_throughput_rows_are_saved_at_once_and_finished_in_grid_order():
    sweep = ScriptedSweep("throughput", refuses="b")
    tracker = play(sweep, ("c", Finished(outcome())), ("a", Finished(outcome())))
    assert sweep.calls == ["record c", "finish a"]

    assert not tracker.handle(job("b"), Started())
    assert sweep.calls[2:] == ["finish c"]


def test_after_an_interruption_waiting_rows_are_finished_and_waiting_bad_input_is_not():
    sweep = ScriptedSweep("throughput")
    play(sweep, ("b", Finished(outcome("failed", bad_input=True))), ("c", Finished(outcome()))).close()

    assert sweep.calls == ["record c", "finish c"]


def test_bad_input_ends_the_sweep_only_if_no_earlier_job_loaded():
    bad, sweep = Finished(outcome("failed", bad_input=True)), ScriptedSweep()
    play(sweep, ("b", bad), ("a", Finished(outcome())))
    assert sweep.calls == ["finish a", "finish b"]

    with pytest.raises(UsageError):
        play(ScriptedSweep(), ("a", bad))


@pytest.mark.parametrize(
    ("between", "shared"),
    [
        ([("b", Started(machine="one"))], True),
        ([("b", Started(machine="one")), ("b", Released())], True),
        ([("b", Started(machine="two"))], False),
        ([("b", Started(machine="one")), ("a", Released()), ("a", Started(machine="two"))], False),
    ],
    ids=["beside it", "beside it for a while", "on another machine", "run again elsewhere"],
)
def test_a_host_is_shared_if_another_job_ran_on_it_meanwhile(between, shared):
    sweep = ScriptedSweep()
    play(sweep, ("a", Started(machine="one")), *between, ("a", Finished(outcome())))

    assert sweep.saved["a"].host_shared is shared


@pytest.mark.parametrize("released", [False, True])
def test_a_finished_job_holds_its_host_until_it_is_released(released):
    sweep, first = ScriptedSweep(), [("a", Started()), ("a", Finished(outcome()))]
    if released:
        first.append(("a", Released()))
    play(sweep, *first, ("b", Started()), ("b", Finished(outcome())))

    assert sweep.saved["b"].host_shared is not released


def test_a_relay_answers_a_thread_and_raises_its_error_on_the_main_one():
    def call():
        relay.send("progress", wait=False)
        raise ValueError(relay.send("question"))

    with interrupts.handling_signals(), pytest.raises(ValueError, match="QUESTION"), Relay(1) as relay:
        relay.start(call)
        while relay.running:
            for message, answer in relay.receive():
                answer(message.upper())


def test_an_error_on_the_main_thread_stops_a_job_that_waits_for_an_answer():
    went_on = threading.Event()
    with interrupts.handling_signals(), contextlib.suppress(UsageError), Relay(1) as relay:
        call = relay.start(lambda: (relay.send("question"), went_on.set()))
        raise UsageError("bad input")

    assert isinstance(call.exception(0), KeyboardInterrupt) and not went_on.is_set()
