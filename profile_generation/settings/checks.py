"""Settings that are each valid, but not together."""

from __future__ import annotations

import math
import re
import shlex
import shutil
from collections.abc import Sequence

from profile_generation.errors import UsageError
from profile_generation.settings.grid import MAX_SESSIONS
from profile_generation.settings.objectives import parse_limit
from profile_generation.settings.option import flag
from profile_generation.settings.server_setup import api_of, check_server
from profile_generation.settings.settings import Settings


def check_variants(settings: Settings, variants: Sequence[Settings]) -> None:
    """Every check of a command that needs no engine or GPU. Backends are not resolved yet."""
    for each in variants:
        check_settings(each)
        check_placement(each)
    _check_overridden(settings, variants)
    _check_gpu_flags(variants)
    _check_server_gpus(variants)


def check_settings(settings: Settings) -> None:
    if settings.resume and settings.out is None:
        raise UsageError("--resume needs --out, the folder of the run to go on with.")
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


def _check_overridden(settings: Settings, variants: Sequence[Settings]) -> None:
    """Refuse a setting that every variant replaces, since it would be measured nowhere."""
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


def check_placement(settings: Settings) -> None:
    """Refuse what `--ray`, `--parallel` and `--wait-for-idle` cannot be combined with."""
    if settings.url and settings.wait_for_idle:
        raise UsageError(
            "--wait-for-idle waits before a load, and the server at --url already holds its GPUs. Leave it out."
        )
    if settings.client_nodes:
        return _check_client_nodes(settings)
    if not settings.ray and settings.parallel == 1:
        return
    asked = "--ray" if settings.ray else "--parallel"
    if settings.url:
        raise UsageError(
            f"{asked} runs points at once, and each would measure the others' load on the server at --url. "
            f"Leave {asked} out, or give each point its own server with --server-cmd. "
            "For more load on one server, use --client-processes, or --ray with --client-nodes."
        )
    if (device := _device(settings)) not in (None, "cuda", "cpu"):
        raise UsageError(f"{asked} can set aside only NVIDIA GPUs, not --device {device}. Leave {asked} out.")
    if settings.ray:
        _check_ray(settings, settings.ray)


def _check_client_nodes(settings: Settings) -> None:
    if not settings.url:
        raise UsageError(
            "--client-nodes needs a server that every node can reach. Start it, and give its --url."
        )
    if not settings.ray:
        raise UsageError(
            "--client-nodes takes its nodes from a Ray cluster. Add --ray auto, or --ray HOST:PORT."
        )
    ray_endpoint(settings.ray)
    if settings.parallel > 1:
        raise UsageError("With --client-nodes the points run one after another. Leave --parallel out.")


def _check_gpu_flags(variants: Sequence[Settings]) -> None:
    settings = variants[0]
    if (settings.gpus or settings.wait_for_idle) and not any(map(may_use_gpus, variants)):
        asked = "--gpus" if settings.gpus else "--wait-for-idle"
        raise UsageError(f"{asked} has no use here, since no point runs on an NVIDIA GPU. Leave it out.")


def _check_server_gpus(variants: Sequence[Settings]) -> None:
    stated = [each for each in variants if each.server_gpus]
    if stated and not any(each.uses_server for each in stated):
        raise UsageError("--server-gpus is for a server: an engine's own GPUs are counted. Leave it out.")
    if any(each.command != "capacity" and not each.gpu_hour_price for each in stated):
        raise UsageError("--server-gpus only feeds the cost. Add --gpu-hour-price, or leave it out.")


def may_use_gpus(settings: Settings) -> bool:
    """False only for a `--device` known not to be NVIDIA's, which a plug-in's option may spell in any way."""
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
            "With --ray it is Ray that chooses the GPUs. Leave --gpus out; to offer only some GPUs, "
            "set CUDA_VISIBLE_DEVICES for `ray start` on their node."
        )
    if settings.reuse_engine and settings.command != "capacity":
        raise UsageError("With --ray each point is a task with its own worker. Leave --reuse-engine out.")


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


def refuse(settings: Settings, names: str, reason: str) -> None:
    """Refuse the first of these settings, named with spaces between, that the user set."""
    for name in names.split():
        if name in settings.given and getattr(settings, name) is not False:
            raise UsageError(f"{flag(name)} {reason}.")


def check_traffic(settings: Settings) -> None:
    """Refuse every combination in which a traffic flag would do nothing."""
    _check_data(settings)
    _check_load(settings)
    _check_requests(settings)
    _check_images(settings)
    _check_objectives(settings)


def reworking_flags(s: Settings) -> list[str]:
    """The flags in use that rework a data set's prompts or replies, which whole requests do not allow."""
    off = {"turns": 1, "shared_prefix": 0, "skip_tokenize": False, "cancel_rate": 0}
    return [name for name, value in off.items() if getattr(s, name) != value]


def _check_data(s: Settings) -> None:
    if s.random_lengths:
        if s.random_input_len is None or s.random_output_len is None:
            raise UsageError("--dataset-name random needs both --random-input-len and --random-output-len.")
        if s.dataset:
            refuse(s, "prompt_source", "and DATASET would both give the text. Leave one out")
    else:
        refuse(s, "random_input_len random_output_len random_range_ratio", "needs --dataset-name random")
        if s.dataset is None and (s.command == "throughput" or "dataset_name" in s.given):
            raise UsageError(
                f"{s.command} needs a DATASET before MODEL, or random data: "
                "--dataset-name random --random-input-len 512 --random-output-len 128."
            )
    if s.whole_requests:
        reason = "does not apply to whole requests, which are sent as written"
        refuse(
            s,
            " ".join([*reworking_flags(s), "prompt_source", "scale_lengths"]),
            f"{reason}. Leave it out, or use --dataset-name sharegpt",
        )
    if s.lengths_from_file:
        refuse(s, "turn_tokens", "has no effect: DATASET gives the turns. Leave it out")
    else:
        refuse(s, "sharegpt_output_len max_prompt_tokens", "applies only to prompts taken from a DATASET")
    if s.dataset or s.random_lengths:
        refuse(
            s,
            "prompt_tokens completion_tokens",
            "has no effect: the data set gives the lengths. Leave it out",
        )
    else:
        refuse(s, "skip_tokenize skip_detokenize", "needs a data set: fixed shapes are never tokenized")


def _check_load(s: Settings) -> None:
    for name, sessions in (("concurrency", max(s.concurrency)), ("max_concurrency", s.max_concurrency)):
        if (nodes := math.ceil(sessions / MAX_SESSIONS)) > (s.client_nodes or 1):
            raise UsageError(
                f"{flag(name)} {sessions}: a machine holds at most {MAX_SESSIONS:,} sessions. Lower it, or "
                f"spread a server's streams with --ray and --client-nodes {nodes} or more."
            )
    if s.open_loop:
        refuse(s, "test_round", "has no effect on arrivals at a rate. Use -n or --duration")
        if s.stagger:
            refuse(
                s, "stagger", "has no effect on arrivals at a rate, which are already spread. Leave it out"
            )
        if s.command == "sweep" and s.num_prompts is None and s.duration is None:
            raise UsageError("--rate needs an end: add -n REQUESTS or --duration SECONDS.")
    else:
        needed = "--search rate" if s.command == "capacity" else "--rate"
        # Whether DATASET is a timed trace, whose search --max-rate bounds, shows when it is read.
        refuse(s, "arrival burstiness" + ("" if s.lengths_from_file else " max_rate"), f"needs {needed}")
        if s.num_prompts is not None or s.duration is not None:
            refuse(s, "test_round", "has no effect where -n or --duration ends a point. Leave one out")
    if s.stagger == "auto" and s.warmup_round == 0:
        refuse(s, "warmup_round", "0 leaves no request to time for --stagger. Give that seconds, or 0")
    if s.arrival != "gamma":
        refuse(s, "burstiness", "needs --arrival gamma")
    if s.dataset is None or s.random_lengths:
        refuse(s, "replay_speed window", "needs a timed trace as DATASET")
        refuse(s, "scale_lengths", "needs a trace as DATASET")
    if s.command == "capacity" and len(s.replay_speeds) > 1:
        raise UsageError("capacity starts its search from --replay-speed. Give it one value.")


def _check_requests(s: Settings) -> None:
    if s.turns == 1:
        refuse(s, "think_time turn_tokens", "needs --turns 2 or more")
    if not s.shared_prefix:
        refuse(s, "num_prefixes", "needs --shared-prefix")
    elif not s.lengths_from_file:
        length = s.random_input_len or min(s.prompt_tokens)
        if s.shared_prefix >= length:
            raise UsageError(
                f"--shared-prefix {s.shared_prefix} is part of the prompt and leaves nothing of {length} "
                "tokens. Shorten it or lengthen the prompts."
            )
    if s.no_stream_output and s.cancel_rate:
        raise UsageError("--cancel-rate stops a request at a token, so it needs streaming. Leave one out.")
    if s.uses_server:
        refuse(s, "skip_detokenize", "has no effect on a server, which always sends text. Leave it out")
        if api_of(s) != "completions":
            refuse(
                s,
                "skip_tokenize",
                f"sends token ids, which --api {api_of(s)} and its route do not take. Leave one out",
            )


def _check_images(s: Settings) -> None:
    if not s.image_size:
        return refuse(s, "images", "needs --image-size, such as --image-size 1024x768")
    if not s.uses_server:
        raise UsageError(
            "--image-size needs a server, since in-process engines are given only text and token ids. "
            "Serve the model and add --url or --server-cmd, or leave it out."
        )
    if api_of(s) == "completions":
        raise UsageError(
            "--image-size needs a chat, since /v1/completions takes no images. "
            "Use --api chat, with no route at the end of --url."
        )


def _check_objectives(s: Settings) -> None:
    if s.command == "capacity" and not s.slo:
        raise UsageError("capacity needs an objective, such as --slo 'ttft.p99<=500ms'.")
    # Each shape of a search must be able to meet them.
    longest_output = s.random_output_len or (min if s.command == "capacity" else max)(s.completion_tokens)
    for limit in map(parse_limit, s.slo):
        if s.no_stream_output and limit.metric != "e2e":
            raise UsageError(f"--slo '{limit}' cannot be measured with --no-stream-output. Only e2e can.")
        if longest_output == 1 and limit.metric not in ("ttft", "e2e"):
            raise UsageError(f"--slo '{limit}' cannot be measured on one output token. Ask for two or more.")
