"""Settings that are each valid, but not together."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence

from profile_generation.errors import UsageError
from profile_generation.settings.option import flag
from profile_generation.settings.server import check_server
from profile_generation.settings.settings import Settings
from profile_generation.settings.traffic import check_traffic


def check_settings(settings: Settings) -> None:
    """For one variant's settings."""
    if not settings.model:
        raise UsageError(
            "MODEL is missing. Name a model folder or hub name first, or set 'model' in --config."
        )
    prompts, completions = len(settings.prompt_tokens), len(settings.completion_tokens)
    if prompts != completions:
        defaulted = (
            "" if {"prompt_tokens", "completion_tokens"} <= settings.given else " (one of them by default)"
        )
        raise UsageError(
            f"--prompt-tokens (-pt) has {prompts} values and --completion-tokens (-ct) has {completions}{defaulted}. "
            "They pair by position, so give equally many, such as -pt 128 2048 -ct 128 128."
        )
    if settings.resume and settings.out is None:
        raise UsageError("--resume needs --out, the folder of the run to go on with.")
    if settings.redo and not settings.resume:
        raise UsageError("--redo measures saved points again. Add --resume and --out.")
    if settings.gpu_memory is not None and not settings.dry_run:
        raise UsageError("--gpu-memory only feeds a prediction. Add --dry-run, or leave it out.")
    if settings.torch_trace and settings.reuse_engine:
        raise UsageError(
            "--torch-trace ends each point's worker to start a traced one, so --reuse-engine would keep none. "
            "Leave one out."
        )
    if settings.worker_prefix and not settings.ray:  # a node has its own PATH
        _check_prefix(settings.worker_prefix)
    check_server(settings)
    check_traffic(settings)


def check_overridden(settings: Settings, variants: Sequence[Settings]) -> None:
    """A setting that every variant replaces would be measured nowhere."""
    if settings.model and all(each.model != settings.model for each in variants):
        raise UsageError(
            f"MODEL '{settings.model}' would not be measured, since --vary or the variants name only others. "
            "Give one of those as MODEL, or add it to them."
        )
    for name in sorted(settings.given - {"engine_option"}):  # options merge
        if all(getattr(each, name) != getattr(settings, name) for each in variants):
            raise UsageError(
                f"{flag(name)} has no effect, since every variant sets its own. Leave it out, or change them."
            )


def _check_prefix(prefix: str) -> None:
    try:
        program = shlex.split(prefix)[0]
    except ValueError as error:
        raise UsageError(f"--worker-prefix: {error}. Quote it as you would for a shell.") from None
    if shutil.which(program) is None:
        raise UsageError(
            f"--worker-prefix: '{program}' is not a program on PATH. Install it, or give its path."
        )
