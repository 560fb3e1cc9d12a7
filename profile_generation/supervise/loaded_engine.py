"""A loaded engine with all that belongs to it: its worker, its monitor, and a server if we start one."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from pathlib import Path

from profile_generation.backends.table import backend_of
from profile_generation.checkpoint.footprint import footprint
from profile_generation.monitor.handle import Monitor
from profile_generation.protocol.messages import LoadEngine, Ready
from profile_generation.settings.secrets import redact
from profile_generation.settings.settings import Settings
from profile_generation.store.folder import LOG_FILE
from profile_generation.store.schema.engine import EngineInfo
from profile_generation.supervise.job import Job
from profile_generation.supervise.server import SERVER_LOG_FILE, Server, client_options
from profile_generation.supervise.worker_process import WorkerProcess
from profile_generation.system import interrupts
from profile_generation.system.gpus import gpu_inventory
from profile_generation.system.visible import shown_by_index


class LoadedEngine:
    """The processes of one load of a model. `open` may fail half-way; `close` undoes whatever it did."""

    worker: WorkerProcess
    ready: Ready

    def __init__(self, job: Job, torch_trace_dir: Path | None = None) -> None:
        self.key = job.engine_key
        self.monitor: Monitor | None = None
        self.load_s: float | None = None
        self._job, self._settings, self._torch_trace_dir = job, job.spec.settings, torch_trace_dir
        self.server: Server | None = None
        self._cleanup = contextlib.ExitStack()

    def open(self) -> None:
        job, settings = self._job, self._settings
        env = _gpu_variables(job)
        load = LoadEngine(
            settings.backend,
            settings.model,
            job.options,
            settings.top_k,
            settings.top_p,
            settings.temperature,
            settings.stall_timeout,
            settings.allow_short_output or settings.whole_requests,
            settings.use_uvloop,
            str(self._torch_trace_dir) if self._torch_trace_dir else None,
            client_nodes=job.client_nodes,
        )
        with interrupts.shielded():
            # Closed in reverse: the monitor last, since it waits for the memory to fall back.
            self._cleanup.callback(lambda: self.monitor.close() if self.monitor else None)
            if settings.server_cmd:
                self.server = Server(job)
                self._cleanup.callback(self.server.close)
            self.worker = WorkerProcess(load, settings, job.folder / LOG_FILE, env)
            self._cleanup.callback(self.worker.close)
            trees = [self.server.tree, self.worker.tree] if self.server else [self.worker.tree]
            # A server that we did not start is on no GPU of ours, unless --gpus says so.
            remote = settings.uses_server and not settings.server_cmd
            gpus = (job.gpus or ()) if remote else job.gpus
            # A bare interpreter takes no GPU memory and ends with our socket, so it needs no monitor yet.
            if not settings.worker_prefix:
                self.worker.launch()
            self.monitor = Monitor(trees, gpus, job.folder / LOG_FILE, external=remote)
        began_s = time.monotonic()
        url = self.server.launch(env) if self.server else settings.url or ""
        self.worker.launch()
        self.monitor.update_trees(trees)
        if self.server:
            self.server.wait_until_healthy(url)
        if settings.uses_server:
            load.options = client_options(settings, url, job.spec.completion_tokens)
        self.ready = self.worker.start()
        self.load_s = time.monotonic() - began_s
        endpoint = load.options["endpoint"] if remote else None
        self.monitor.loaded(self.ready.gpu_uuids, endpoint and (endpoint.host, endpoint.port))
        self.ready.warnings += _unused_gpu(settings, self.ready)

    def engine_info(self) -> EngineInfo:
        reported = {
            f.name: getattr(self.ready, f.name)
            for f in dataclasses.fields(Ready)
            if f.name in EngineInfo.__struct_fields__
        }
        settings = self.ready.settings or ({} if self._settings.uses_server else self._job.options)
        reported["settings"] = dict(redact("engine_option", settings))
        resolved = self._job.options | settings
        layout = backend_of(self.ready.backend or self._settings.backend).layout
        # A local folder of the same name says nothing of what a server has loaded.
        loaded_here = not (self.ready.simulated or self._settings.uses_server)
        if loaded_here and (found := footprint(self._settings.model, resolved, layout)):
            reported["settings"]["model_footprint"] = dataclasses.asdict(found)
        return EngineInfo(**reported)

    def log_to(self, folder: Path) -> None:
        """Send further output to the folder of the next point that reuses this engine."""
        self.worker.log.move_to(folder / LOG_FILE)
        if self.server:
            self.server.log.move_to(folder / SERVER_LOG_FILE)

    def close(self) -> None:
        self._cleanup.close()


def _gpu_variables(job: Job) -> dict[str, str]:
    """What shows the engine only the job's GPUs. A server may be vLLM, which reads them as numbers."""
    settings = job.spec.settings
    if job.gpus and (settings.server_cmd or backend_of(settings.backend).gpus_by_index):
        return shown_by_index(job.gpus, gpu_inventory(job.gpus).gpus)
    return {} if job.gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(job.gpus)}


def _unused_gpu(settings: Settings, ready: Ready) -> list[tuple[str, str]]:
    """An engine on torch falls back to the CPU without a word where torch cannot use the driver."""
    on_torch = "torch" in backend_of(settings.backend).packages
    fell_back = on_torch and ready.gpu_uuids == [] and "device" not in settings.asked_options()
    if not (fell_back and gpu_inventory().visible):
        return []
    message = (
        "NVML sees a GPU and torch does not, so these figures are the CPU's. For the cause and the remedy, "
        "run: profile-generation doctor. To measure the CPU on purpose, give --device cpu."
    )
    return [("gpu_unused", message)]
