"""Records runs on the shimmed vLLM and SGLang, each with the engine's log of steps saved beside it.

with started("vllm", "http", folder, pool_tokens=4096, max_num_batched_tokens=512) as engine:
    run = engine.record("busy", "-c", 8, "-pt", 128, "-ct", 64, STEP_MS=40, PREFILL_MS=0.2)
for repeat in repeats(run):
    print(repeat.point["metrics"], len(repeat.steps))
"""

import contextlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

from profile_generation.store.recording import Recording, load_recording
from tests.support.shimmed import Shimmed
from tests.support.tiny_model import tiny_model

WAYS = ("in-process", "http")
_SERVER_FLAGS = {
    "vllm": "--max-model-len {context} --block-size 16 --num-gpu-blocks-override {blocks} "
    "--enable-prompt-tokens-details",
    "sglang": "--context-length {context} --page-size 16 --max-total-tokens {pool} --enable-cache-report",
}


@dataclass(frozen=True)
class Started:
    """An engine that is ready to be measured. A server is started once; in-process, each run loads it anew."""

    shimmed: Shimmed
    flags: list

    def record(self, name, *flags, command=(), **cost):
        """Run the profiler at this `cost` of `shims/step_cost.py`, and return the run's folder.

        `command` holds the words before the model, such as `throughput` and a trace.
        """
        self.shimmed.set_cost(**cost)
        folder, start_s = self.shimmed.folder / name, time.monotonic()
        words = [*command, tiny_model(), *self.flags, *flags, "--out", name]
        done = self.shimmed.cli(self.shimmed.folder, *words)
        assert done.status == 0, done.output
        (folder / "steps.json").write_text(json.dumps({"cost": cost, "steps": self.shimmed.steps(start_s)}))
        return folder


@contextlib.contextmanager
def started(engine, way, folder, pool_tokens=16384, context_tokens=1024, env=None, **options):
    """`options` are the engine's own, such as `max_num_batched_tokens` or `chunked_prefill_size`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Shimmed(engine, Path(folder).resolve()) as shimmed:
        shimmed.env |= env or {}
        if way == "in-process":
            flags = [*shimmed.in_process(pool_tokens, **options), "--session-len", context_tokens]
        else:
            sizes = {"context": context_tokens, "pool": pool_tokens, "blocks": pool_tokens // 16 + 1}
            words = _SERVER_FLAGS[engine].format(**sizes).split()
            for name, value in options.items():
                words += ["--" + name.replace("_", "-"), *([] if value is True else [value])]
            flags = ["--url", shimmed.start_server(*words)]
        yield Started(shimmed, flags)


@dataclass(frozen=True)
class Logged:
    """The first repeat of a point, with the steps that the engine took during it, on the same clock in seconds."""

    point: dict
    folder: Path
    recording: Recording
    cost: dict
    steps: list


def repeats(run):
    """Each point of a folder that `record` made."""
    log = json.loads((Path(run) / "steps.json").read_text())
    for point in json.loads((Path(run) / "run.json").read_text())["points"]:
        folder = Path(run) / "points" / point["id"] / "0"
        recording = load_recording(folder)
        start_s, end_s = recording.start_ns / 1e9, recording.request_end_ns.max() / 1e9
        steps = [step for step in log["steps"] if start_s <= step["start"] <= end_s]
        yield Logged(point, folder, recording, log["cost"], steps)
