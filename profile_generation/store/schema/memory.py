"""Memory, energy and GPU health."""

from __future__ import annotations

from msgspec import Struct


class GpuMemory(Struct, kw_only=True):
    uuid: str
    index: int | None = None
    name: str | None = None


class Memory(Struct, kw_only=True):
    #: Above the level before the worker started, summed over `gpus`.
    gpu_peak_bytes: int | None = None
    host_peak_bytes: int | None = None
    weights_bytes: int | None = None
    kv_pool_bytes: int | None = None
    kv_used_peak_bytes: int | None = None
    kv_bytes_per_token: float | None = None
    #: The GPUs that the engine really used.
    gpus: list[GpuMemory] = []


class Energy(Struct, kw_only=True):
    joules_per_output_token: float | None = None
