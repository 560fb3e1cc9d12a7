"""What `doctor` finds out about the installed packages, the machine and a model."""

from __future__ import annotations

import contextlib
import math
import os
import resource
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from profile_generation.analysis.host import BUSY_SHARE
from profile_generation.backends.backend import Backend, NotInstalled
from profile_generation.backends.interpreter import Interpreter
from profile_generation.backends.keyword_engine import KeywordEngine
from profile_generation.backends.resolve import auto_backend, resolve, worker_interpreter
from profile_generation.backends.table import BACKENDS
from profile_generation.checkpoint.config import language_config
from profile_generation.checkpoint.files import is_hub_name, model_file, read_config, read_json
from profile_generation.checkpoint.footprint import deploy
from profile_generation.errors import UsageError
from profile_generation.report.table import GIB, size
from profile_generation.settings.settings import make_settings
from profile_generation.settings.variants import Variant
from profile_generation.supervise.idle_gpus import IDLE_BYTES
from profile_generation.system import scheduler
from profile_generation.system.cgroup import cpu_quota
from profile_generation.system.gpus import GpuInventory, GpuState, gpu_inventory
from profile_generation.version import __version__
from profile_generation.worker.engines.lmdeploy.releases import parse_release

#: From this release on, the `pynvml` distribution has no module of that name, and depends on nvidia-ml-py.
_HARMLESS_PYNVML = (12, 0)
_OLDEST_NVIDIA_ML_PY = (12, 535)
_TORCH_TIMEOUT_S = 120
#: Room for 4,096 streams and the process's own files.
ENOUGH_DESCRIPTORS = 4352
#: Shared memory for NCCL and Ray. Docker's default is 64 MiB.
ENOUGH_SHM_BYTES = GIB
#: For how long the host's load is watched. It is in the way from this share of our cores, or this CPU pressure.
_LOAD_WATCH_S, _CROWDED_SHARE, _HIGH_PRESSURE = 0.5, 0.4, 0.1
#: The engines that run only when `--backend` names them.
_NAMED_ONLY = [name for name, each in BACKENDS.items() if isinstance(each, KeywordEngine)]


@dataclass(frozen=True)
class Check:
    """One line of the output."""

    topic: str
    text: str
    #: What mends it. Only a problem has one.
    remedy: str | None = None


def examine(model: str | None, python: str | None) -> Iterator[Check]:
    own, worker, gpus = worker_interpreter(None), worker_interpreter(python), gpu_inventory()
    yield Check("profiler", f"{__version__}, on Python {own.version} at {own.executable}")
    if python:
        yield Check("worker", f"Python {worker.version} at {worker.executable}")
    engines = list(_engines(worker, gpus, python))
    yield from engines
    backend, reason = auto_backend(worker)
    # An environment that was made for an engine which `auto` never takes is not at fault if `auto` cannot run.
    served = any(each.topic in worker.packages.keys() & _NAMED_ONLY and not each.remedy for each in engines)
    for check in _auto(backend, reason, python):
        yield Check(check.topic, check.text) if served else check
    yield nvml_binding(own)
    yield from _gpus(gpus)
    quota = cpu_quota()
    yield from (descriptors(), shared_memory(), processors(quota[0] if quota else None), host_load())
    if model:
        yield from _model(model, BACKENDS[backend], gpus)


def _engines(worker: Interpreter, gpus: GpuInventory, python: str | None) -> Iterator[Check]:
    needs_gpu = {name: each.needs_gpu for each in BACKENDS.values() for name in each.packages}
    for name in needs_gpu:
        version = worker.packages.get(name)
        if name in _NAMED_ONLY:
            yield from _named_engine(name, version, python)
        elif version is None:
            how = f"; to profile it: {worker.pip} install {name}" if needs_gpu[name] and gpus.visible else ""
            yield Check(name, f"not installed{how}")
        elif name == "torch" and gpus.visible and (cause := _why_torch_sees_no_gpu(worker)):
            remedy = (
                f"{worker.pip} install --force-reinstall torch, in a build for the CUDA version that "
                "nvidia-smi shows or an older one; or update the driver"
            )
            yield Check(name, f"{version}: NVML sees a GPU and torch does not ({cause})", remedy)
        else:
            yield Check(name, version)
    for name, target in worker.plug_ins.items():
        yield Check("plug-in", f"--backend {name} is {target}")


def _named_engine(name: str, version: str | None, python: str | None) -> Iterator[Check]:
    if version is None:
        yield Check(name, "not installed; --python can name an environment that has it")
        return
    try:
        variant = resolve(Variant(make_settings("sweep", {"backend": name, "python": python})))
    except UsageError as error:
        yield Check(name, f"{version}, which cannot run", str(error))
        return
    yield Check(name, version)
    yield from (Check("", message) for _, message in variant.warnings)


def _why_torch_sees_no_gpu(worker: Interpreter) -> str | None:
    """torch's own words, or None if it can use a GPU. Importing it takes seconds."""
    command = [worker.executable, "-c", "import torch; torch.cuda.init()"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TORCH_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return f"it did not answer in {_TORCH_TIMEOUT_S} s"
    last_line = done.stderr.strip().rpartition("\n")[2][:300]
    return (last_line or f"exit status {done.returncode}") if done.returncode else None


def _auto(backend: str, reason: str, python: str | None) -> Iterator[Check]:
    """Asks the checks that a sweep starts with, so that the two cannot disagree."""
    text = f"takes {backend}: {reason}"
    try:
        variant = resolve(Variant(make_settings("sweep", {"backend": backend, "python": python})))
    except UsageError as error:
        if isinstance(error, NotInstalled) and error.command:
            yield Check("auto", f"{text}. {error.problem}", error.command)
        else:
            yield Check("auto", f"{text}, which cannot run", str(error))
        return
    yield Check("auto", text)
    yield from (Check("", message) for _, message in variant.warnings)


def nvml_binding(own: Interpreter) -> Check:
    """The monitor runs in our environment, whatever `--python` says."""
    official, other = own.packages.get("nvidia-ml-py"), own.packages.get("pynvml")
    install = f"{own.pip} install --upgrade --force-reinstall nvidia-ml-py"
    if other and parse_release(other) < _HARMLESS_PYNVML:
        text = f"the old pynvml distribution ({other}) shadows nvidia-ml-py, so GPU readings may be absent"
        return Check("pynvml", text, f"{own.pip} uninstall -y pynvml && {install}")
    if official is None or parse_release(official) < _OLDEST_NVIDIA_ML_PY:
        return Check(
            "pynvml", f"nvidia-ml-py {f'{official} is too old' if official else 'is missing'}", install
        )
    return Check("pynvml", f"from nvidia-ml-py {official}")


def _model(model: str, backend: Backend, gpus: GpuInventory) -> Iterator[Check]:
    source = backend.layout.source(model, {})
    if source.out_of_reach:
        yield Check("model", f"'{model}' is not checked: {source.out_of_reach}")
        return
    whole = read_config(source)
    if whole is None:
        if is_hub_name(model):
            text = f"'{model}' is no folder here, and the hub gave no config.json for it"
            yield Check(
                "model", text, "check the name and the network; for a gated model, run: hf auth login"
            )
        else:
            problem = "has no readable config.json" if Path(model).exists() else "does not exist"
            yield Check("model", f"'{model}' {problem}", "give the folder that holds the model's config.json")
        return
    config = language_config(whole)
    dtype = "auto" if gpus.visible else "float32"  # the dtype of an engine on the CPU
    held = deploy(model, {"dtype": dtype}, backend.layout, download=True)
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    context = f"a context of {positions:,} tokens" if type(positions) is int else "no stated context"
    quantized = f", {held.checkpoint.quant_method}" if held.checkpoint.quant_method else ""
    yield Check("model", f"{model}: {config.get('model_type', 'of unknown type')}{quantized}, {context}")
    if "auto_map" in whole or "auto_map" in (read_json(model, "tokenizer_config.json") or {}):
        yield Check("", "it brings Python code of its own, which runs only with --trust-remote-code")
    if model_file(model, "tokenizer.json") is None:
        yield Check("", "it has no tokenizer.json: text prompts need transformers here, or --tokenizer NAME")
    yield _weights(held.gpu_weights_bytes(), held.dtype, backend, gpus)


def _weights(weights_bytes: float | None, dtype: str, backend: Backend, gpus: GpuInventory) -> Check:
    if weights_bytes is None:
        return Check("weights", "of unknown size; --dry-run says why")
    text = f"about {size(weights_bytes)} as {dtype}; --dry-run predicts the KV cache too"
    gpu_bytes = gpus.visible[0].total_bytes if gpus.visible else None
    if not gpu_bytes or weights_bytes < gpu_bytes:
        return Check("weights", text)
    count = 2 ** int(weights_bytes // gpu_bytes).bit_length()
    able = next(each for each in (backend, *BACKENDS.values()) if each.acts_on("tp", count))
    remedy = f"--tp {count}" if able is backend else f"--backend {able.name} --tp {count}"
    return Check("weights", f"about {size(weights_bytes)}, more than a GPU's {size(gpu_bytes)}", remedy)


def _gpus(found: GpuInventory) -> Iterator[Check]:
    if found.absent:
        text = f"{found.absent}, so mem(GB) will be empty"
        if found.absent == "no NVIDIA driver":
            yield Check("driver", f"{text}. In a container, GPUs need: docker run --gpus all")
        else:
            yield Check("driver", text, "see whether nvidia-smi works; after a driver update, reboot")
        return
    yield Check("driver", f"NVIDIA {found.driver or 'of unknown version'}")
    yield from (_gpu(gpu, gpu in found.visible) for gpu in found.gpus)
    if not found.visible:
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        yield Check("GPUs", f"CUDA_VISIBLE_DEVICES='{setting}' shows none", "unset CUDA_VISIBLE_DEVICES")


def _gpu(gpu: GpuState, visible: bool) -> Check:
    text = f"{gpu.name or gpu.uuid}, {size(gpu.used_bytes)} of {size(gpu.total_bytes)} in use"
    others = ", ".join(_process(pid, size_bytes) for pid, size_bytes in gpu.processes.items())
    if not others and (gpu.used_bytes or 0) > IDLE_BYTES:
        others = "a process that the driver does not list here"
    text += f", by {others}" if others else ", idle"
    if not visible:
        return Check(f"GPU {gpu.index}", f"{text}; hidden by CUDA_VISIBLE_DEVICES")
    remedy = "add --gpus with an idle GPU, or --wait-for-idle" if others else None
    return Check(f"GPU {gpu.index}", text, remedy)


def _process(pid: int, size_bytes: int | None) -> str:
    """Names a process, but not its arguments, which may hold someone's key."""
    details = []
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        details += [process.name(), f"user {process.username()}"]
    details += [size(size_bytes)] if size_bytes else []
    return f"pid {pid} ({', '.join(details)})" if details else f"pid {pid}"


def descriptors() -> Check:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard == resource.RLIM_INFINITY:
        return Check("descriptors", f"{soft:,} open files, raised as far as a run needs")
    text = f"{soft:,} open files" + (f", raised up to {hard:,} where a run needs it" if soft < hard else "")
    if hard >= ENOUGH_DESCRIPTORS:
        return Check("descriptors", text)
    remedy = "sudo prlimit --pid $$ --nofile=65536, or docker run --ulimit nofile=65536"
    return Check("descriptors", f"{text}; each HTTP stream takes one", remedy)


def shared_memory() -> Check:
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return Check("/dev/shm", "this system has none")
    text = f"{size(usage.free)} free of {size(usage.total)}"
    if usage.free >= ENOUGH_SHM_BYTES:
        return Check("/dev/shm", text)
    remedy = "docker run --shm-size 16g, or sudo mount -o remount,size=16G /dev/shm"
    return Check("/dev/shm", f"{text}; with --tp above 1, NCCL and Ray may fail or hang", remedy)


def processors(quota: float | None) -> Check:
    """`quota` is the cgroup's limit, in cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    text = f"{cores} core{'s' if cores > 1 else ''}"
    if quota is None or quota >= cores:
        return Check("CPU", f"{text}, no quota below that")
    return Check(
        "CPU",
        f"{text}, but a quota of {quota:g}: the kernel pauses a run that uses more, which looks like a stall",
        f"docker run --cpuset-cpus in place of --cpus, or export OMP_NUM_THREADS={math.ceil(quota / 2)}",
    )


def host_load() -> Check:
    """What other programs do with our cores while this one sleeps."""
    if why := scheduler.why_unknown():
        return Check("load", f"not known, and a run cannot warn of a busy host: {why}")
    began_ns, before, pressure_ns = time.monotonic_ns(), scheduler.cpu_times(), scheduler.pressure_ns()
    time.sleep(_LOAD_WATCH_S)
    length_ns, after = time.monotonic_ns() - began_ns, scheduler.cpu_times()
    pressure = min((scheduler.pressure_ns() - pressure_ns) / length_ns, 1)
    online = before.keys() & after.keys()
    ours = scheduler.allowed_cpus(0) & online or online
    spent = scheduler.spent(before, after, ours)
    used = max(len(ours) - spent.unused_ns / length_ns, 0)
    stolen = spent.stolen_ns / length_ns / len(ours)
    text = f"other programs use {used:.1f} of {len(ours)} cores; "
    text += "" if math.isnan(pressure) else f"CPU pressure {pressure:.0%}, "
    text += f"steal {stolen:.0%}"
    if used >= _CROWDED_SHARE * len(ours) or pressure >= _HIGH_PRESSURE:
        remedy = "find them with top, then stop them or move them to other cores with taskset"
        return Check("load", f"{text}. A run that waits for a CPU warns host_busy", remedy)
    return Check("load", text, "use a machine with dedicated cores" if stolen >= BUSY_SHARE else None)
