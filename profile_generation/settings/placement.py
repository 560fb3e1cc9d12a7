"""What the flags that choose GPUs and machines cannot be combined with."""

from __future__ import annotations

import re
from collections.abc import Sequence

from profile_generation.errors import UsageError
from profile_generation.settings.settings import Settings


def check_placement(settings: Settings) -> None:
    """For one variant's settings, before its backend is resolved."""
    if settings.url and settings.wait_for_idle:
        raise UsageError(
            "--wait-for-idle waits before a load, and the server at --url already holds its GPUs. Leave it out."
        )
    if not settings.ray and settings.parallel == 1:
        return
    flag = "--ray" if settings.ray else "--parallel"
    if settings.url:
        raise UsageError(
            f"{flag} runs points at once, and each would measure the others' load on the server at --url. "
            f"Leave {flag} out, or give each point its own server with --server-cmd. "
            "For more load on one server, use --client-processes."
        )
    if (device := _device(settings)) not in (None, "cuda", "cpu"):
        raise UsageError(f"{flag} can set aside only NVIDIA GPUs, not --device {device}. Leave {flag} out.")
    if settings.ray:
        _check_ray(settings, settings.ray)


def check_cards(variants: Sequence[Settings]) -> None:
    settings = variants[0]
    if (settings.gpus or settings.wait_for_idle) and not any(map(may_use_cards, variants)):
        flag = "--gpus" if settings.gpus else "--wait-for-idle"
        raise UsageError(f"{flag} has no use here, since no point runs on an NVIDIA GPU. Leave it out.")


def may_use_cards(settings: Settings) -> bool:
    """A plug-in's option may spell NVIDIA's in any way."""
    return _device(settings) not in ("cpu", "ascend", "maca", "camb")


def _device(settings: Settings) -> object:
    return settings.engine_option.get("device", settings.device)


def _check_ray(settings: Settings, address: str) -> None:
    ray_endpoint(address)
    if settings.parallel > 1:
        raise UsageError(
            "--ray runs as many points at once as the cluster's GPUs hold. Leave --parallel out."
        )
    if settings.gpus:
        raise UsageError(
            "With --ray it is Ray that chooses the GPUs. Leave --gpus out; to offer only some cards, "
            "set CUDA_VISIBLE_DEVICES for `ray start` on their node."
        )
    if settings.reuse_engine:
        raise UsageError("With --ray each point is a task with its own worker. Leave --reuse-engine out.")
    if settings.backend == "auto" and not settings.uses_server:
        raise UsageError(
            "--backend auto looks at this machine, but with --ray the points run on others. "
            "Name the backend, such as --backend turbomind."
        )


def ray_endpoint(address: str) -> tuple[str, int] | None:
    """The head's host and port. None for `auto`, which is the cluster that this machine belongs to."""
    if address == "auto":
        return None
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[3]) < 65536:
        raise UsageError(
            "--ray: expected auto, or the HOST:PORT that `ray start --head` prints, such as 10.0.0.1:6379. "
            "Run the command on a node of the cluster: ray:// and dashboard addresses do not work."
        )
    return found[1] or found[2], int(found[3])
