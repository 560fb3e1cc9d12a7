"""Kills a sweep's parent or worker at a random moment, and checks what is left."""

import contextlib
import csv
import json
import random
import signal
import time
from pathlib import Path

import psutil

from profile_generation import load_run
from profile_generation.store.folder import repeat_folder
from profile_generation.store.recording import load_recording
from tests.support.command import measure
from tests.support.engines import faulty, grid
from tests.support.processes import Background, wait_until

PROMPTS, TOKENS, SESSIONS = (3, 4, 5), 20, 2
COMMAND = [*faulty(step_ms=5), *grid((SESSIONS,), PROMPTS, TOKENS)]


def _saved_ok(folder):
    with contextlib.suppress(FileNotFoundError):
        points = json.loads((folder / "run" / "run.json").read_text())["points"]
        return {point["id"]: point["metrics"] for point in points if point["status"] == "ok"}
    return {}


def _check_rows(folder, saved_before):
    """Nothing lost, and no row that its recording does not bear out."""
    saved = _saved_ok(folder)
    assert saved_before.items() <= saved.items()
    run = load_run(folder / "run")
    assert [point.prompt_tokens for point in run.points] == list(PROMPTS)
    for point in run.points:
        if point.status == "ok":
            recording = load_recording(repeat_folder(run, point, 0))
            assert point.metrics.output_tokens == len(recording.chunk_ns) == SESSIONS * TOKENS
            assert set(recording.request_prompt_tokens) == {point.prompt_tokens}
        else:
            assert point.status == "pending" or point.error
    for path in (folder / "run" / "results.csv", folder / "profile_generation.csv"):
        for row in csv.DictReader(path.read_text().splitlines()) if path.exists() else ():
            expected = f"{saved[row['id']]['output_tok_per_s']:.2f}" if row["status"] == "ok" else ""
            assert row["throughput(out tok/s)"] == expected
    return saved


def kill_and_resume(folder: Path, seed: int, kills: int) -> list[str]:
    """Strike up to `kills` times, resuming after each; then finish the run. Returns the blows that landed."""
    chance, saved, landed = random.Random(seed), {}, []
    for _ in range(kills):
        victim, number = chance.choice(
            [("worker", signal.SIGKILL), ("parent", signal.SIGKILL)] * 2 + [("parent", signal.SIGTERM)]
        )
        delay_s = chance.uniform(0, 0.7)
        with Background(folder, *COMMAND, "--resume") as sweep:
            wait_until(lambda: sweep.monitors() or sweep.process.poll() is not None)
            time.sleep(delay_s)
            saved |= _saved_ok(folder)
            if victim == "worker":
                wait_until(lambda: sweep.workers() or sweep.process.poll() is not None)
            for process in sweep.workers() if victim == "worker" else sweep.family("-m profile_generation"):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
                    landed.append(f"{victim} {number.name}")
            status = sweep.process.wait(120)
            assert status in ((0, 1) if victim == "worker" else (0, 130, -number))
            wait_until(lambda: not sweep.family())
        saved = _check_rows(folder, saved)
        if len(saved) == len(PROMPTS):
            break
    assert measure(folder, *COMMAND, "--resume").status == 0
    assert len(_check_rows(folder, saved)) == len(PROMPTS)
    return landed
