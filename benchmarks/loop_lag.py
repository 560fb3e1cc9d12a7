"""What watching the event loop costs the stamps, and how often its warning is raised with and without a fault."""

import asyncio
import contextlib
import os
import tempfile
import threading
import time
from unittest import mock

import numpy as np

from profile_generation import profile
from profile_generation.protocol.messages import LoadEngine
from profile_generation.protocol.plan import Conversation, Plan, Prompt, Turn
from profile_generation.protocol.recorder import Recorder
from profile_generation.store.schema.run import has_warning
from profile_generation.worker import tasks
from tests.support.blocking import BLOCKING
from tests.support.command import ROOT

RUNS, ROUNDS, TOKENS = 20, 10, 300
CLOSED = {"concurrency": 8, "completion_tokens": 64}
OPEN = {"rate": 50, "num_prompts": 100, "completion_tokens": 8}
#: `memory()` is called five times a second, so each block takes a tenth of the time or delays a tenth of the sends.
CASES = {
    "healthy, closed loop": CLOSED,
    "healthy, open loop": OPEN,
    "blocked, closed loop": CLOSED | {"engine_option": {"block_ms": 50, "every": 2}},
    "blocked, open loop": OPEN | {"engine_option": {"block_ms": 25}},
}


class FromThread:
    """Tokens come from outside the loop, as from an engine's core, at times that it keeps."""

    def __init__(self):
        self.made_ns = []

    async def stream_infer(self, request):
        loop, made = asyncio.get_running_loop(), asyncio.Queue()

        def make():
            for _ in range(TOKENS):
                time.sleep(0.003)
                self.made_ns.append(time.monotonic_ns())
                loop.call_soon_threadsafe(made.put_nowait, 1)

        threading.Thread(target=make).start()
        for _ in range(TOKENS):
            yield await made.get()


def stamp_delays_us(watch):
    engine, recorder = FromThread(), Recorder()
    with (
        contextlib.closing(asyncio.new_event_loop()) as loop,
        mock.patch.object(tasks, "watching_lag", watch),
    ):
        driver = tasks.TaskDriver(engine, LoadEngine("", "", {}), False, loop)
        driver.run(Plan([Conversation([Turn(Prompt([1]), TOKENS)])], 1), recorder)
    return (np.array(recorder.done[0].times_ns) - engine.made_ns) / 1e3


def warns(seed, settings):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(None),
        contextlib.redirect_stderr(None),
    ):
        files = {"out": f"{folder}/run", "csv": f"{folder}/copy.csv"}
        run = profile("m", backend=BLOCKING, prompt_tokens=8, warmup_round=0, seed=seed, **files, **settings)
    assert run.points[0].status == "ok", run.points[0].error
    return has_warning(run.points[0], "client_bound")


def main():
    os.environ["PYTHONPATH"] = str(ROOT)
    watches = {"watched": tasks.watching_lag, "not watched": lambda *_: contextlib.nullcontext()}
    rounds = [{name: stamp_delays_us(watch) for name, watch in watches.items()} for _ in range(ROUNDS)]
    for name in watches:
        median_us, p99_us = np.percentile(np.concatenate([each[name] for each in rounds]), [50, 99])
        print(f"{name:22} a stamp is {median_us:.0f} µs after its token, and {p99_us:.0f} at p99", flush=True)
    for name, settings in CASES.items():
        print(f"{name:22} {sum(warns(seed, settings) for seed in range(RUNS))} of {RUNS} warn", flush=True)


if __name__ == "__main__":
    main()
