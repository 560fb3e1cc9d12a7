"""What runs on a node: one job, or the probes of one search, with its events and files streamed back."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil
import ray

from profile_generation.placement.ray.mailbox import Mailbox
from profile_generation.placement.ray.pieces import JournalTail, pieces
from profile_generation.placement.relay import Relay
from profile_generation.store.schema.placement import Placement
from profile_generation.store.schema.run import Notice
from profile_generation.supervise.hardware import hardware
from profile_generation.supervise.job import PROGRESS, Event, Finished, Job, Measured, Started
from profile_generation.supervise.point_runner import PointRunner
from profile_generation.system import interrupts
from profile_generation.system.gpus import gpu_inventory
from profile_generation.version import __version__
from profile_generation.worker.engines.lmdeploy.environment import use_private_ray
from profile_generation.workload.dataset import Dataset


@dataclass(frozen=True)
class Origin:
    """What the driver's paths and names are relative to."""

    version: str = __version__
    directory: str = field(default_factory=os.getcwd)
    python_path: str = field(default_factory=lambda: os.environ.get("PYTHONPATH", ""))


class _Stderr(io.TextIOBase):
    """Sends what is printed to the driver."""

    def __init__(self, relay: Relay[object]) -> None:
        self._relay = relay

    def write(self, text: str) -> int:
        if text.strip():
            self._relay.send(text, wait=False)
        return len(text)


def measure_point(job: Job, dataset: Dataset, origin: Origin, mailbox: Mailbox | None) -> Iterator[object]:
    """Yields events, pieces of files and printed text. The data set travels apart from the job, since many jobs share one."""
    if origin.version != __version__:
        raise RuntimeError(f"{platform.node()} has profile_generation {__version__}, not {origin.version}")
    interrupts.stopping.clear()  # Ray uses a process again after a cancelled task
    ray_ids = [str(each) for each in ray.get_gpu_ids()]
    with (
        _surroundings(origin, ray_ids),
        tempfile.TemporaryDirectory(prefix="profile-generation-") as scratch,
        Relay[object](threads=1) as relay,
        contextlib.redirect_stderr(_Stderr(relay)),
    ):
        uuids = tuple(gpu.uuid for gpu in gpu_inventory().visible)
        gpus = uuids if len(uuids) == len(ray_ids) else None
        placement = Placement(node=ray.get_runtime_context().get_node_id(), gpus=list(gpus or ray_ids))
        started = Started(placement, hardware(), _machine())
        job = dataclasses.replace(job, spec=msgspec.structs.replace(job.spec, dataset=dataset), gpus=gpus)
        # Ray cancels a task by raising in its main thread, at any line. So the jobs run on another.
        relay.start(lambda: _run_all(job, started, relay, Path(scratch), mailbox))
        journal = JournalTail(Path(scratch))
        while relay.running:
            yield from journal.pieces()
            for message, answer in relay.receive():
                yield from journal.pieces()
                if isinstance(message, JournalTail):
                    journal = message
                else:
                    yield message
                answer(None)


def _run_all(
    first: Job, started: Started, relay: Relay[object], scratch: Path, mailbox: Mailbox | None
) -> None:
    job: Job | None = first
    with contextlib.closing(PointRunner()) as runner:
        while job:
            here = dataclasses.replace(job, folder=scratch / job.spec.id, gpus=first.gpus)
            relay.send(JournalTail(here.folder))
            _run(runner, here, started, relay, job.folder)
            shutil.rmtree(here.folder, ignore_errors=True)
            job = mailbox.receive() if mailbox else None


def _run(runner: PointRunner, job: Job, started: Started, relay: Relay[object], destination: Path) -> None:
    def emit(event: Event) -> bool:
        if isinstance(event, Measured | Finished):
            # An outcome follows its files, and a log is whole only once the engine has ended.
            repeat = event.outcome.repeat
            if not (job.spec.settings.reuse_engine and repeat.status == "ok"):
                runner.close()
            for piece in pieces(job.folder):
                relay.send(piece)
            # A warning should name a file where the user will find it.
            repeat.warnings = [
                Notice(each.code, each.message.replace(str(job.folder), str(destination)))
                for each in repeat.warnings
            ]
        relay.send(event, wait=not isinstance(event, PROGRESS))
        return True  # the driver cancels a job that it does not want

    job.folder.mkdir(exist_ok=True)
    runner.run(job, started, emit)


@contextlib.contextmanager
def _surroundings(origin: Origin, ray_ids: list[str]) -> Iterator[None]:
    """Set the directory and variables that the worker inherits, and put Ray's back afterwards."""
    directory, variables = os.getcwd(), dict(os.environ)
    try:
        with contextlib.suppress(OSError):
            os.chdir(origin.directory)
        if origin.python_path:
            paths = (origin.python_path, variables.get("PYTHONPATH"))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # Ray usually sets this variable, but can be told not to, and does not for a task without GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ray_ids)
        if ray_ids and "OMP_NUM_THREADS" not in psutil.Process().environ():
            # The value is not the node's but Ray's, which gives one thread to a task that reserves only GPUs.
            os.environ.pop("OMP_NUM_THREADS", None)
        use_private_ray(os.environ)
        yield
    finally:
        os.chdir(directory)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)


def _machine() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return platform.node()
