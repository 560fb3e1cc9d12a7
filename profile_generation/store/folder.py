"""The run folder: run.json, the lock, and where each repeat's files lie."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from profile_generation.errors import UsageError
from profile_generation.settings.text import decode_text
from profile_generation.store.files import replacing
from profile_generation.store.schema.run import FORMAT_VERSION, Point, Run

RUN_FILE = "run.json"
RESULTS_FILE = "results.csv"
LOG_FILE = "engine.log"
LOCK_FILE = ".lock"
#: Disk space that the lock file holds back, so that a full disk can still be recorded in run.json.
RESERVE_BYTES = 256 << 10
_BEYOND_FLOAT = re.compile(r'": ?-?\d{310}')


def repeat_folder(run: Run, point: Point, index: int) -> Path:
    return Path(run.path, "points", point.id, str(index))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, or its run.json."""
    file = Path(os.path.expanduser(path))
    file = file if file.is_file() else file / RUN_FILE
    try:
        text = decode_text(file.read_bytes())
        saved = msgspec.json.decode(text)
        version = saved.get("format_version") if isinstance(saved, dict) else None
        if version is None and isinstance(saved, dict) and saved.keys() >= {"points", "model"}:
            raise UsageError(
                f"{file} is a prediction, and only measurements are compared, gated or reported. "
                "Measure its points, and name that run's folder."
            )
        if not isinstance(version, int):
            raise UsageError(f"{file} has no format_version, so it is not a run. Name a run folder.")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{file} has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade profile_generation."
            )
        run = msgspec.convert(saved, Run)
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}. Name a run folder, which holds {RUN_FILE}.") from None
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise UsageError(f"{file} is damaged or is not a run ({error}). Name a run folder.") from None
    if _BEYOND_FLOAT.search(text):
        raise UsageError(f"{file} is damaged: it holds a number too large to be a figure.")
    if not isinstance(run.settings.get("model"), str | None):
        raise UsageError(f"{file} is damaged: its model is not a name.")
    for point in run.points:
        if not re.fullmatch(r"\w[\w.+=-]*", point.id):
            raise UsageError(f"{file} is damaged: the point id {point.id!r} is not a folder name.")
        if [repeat.index for repeat in point.repeats] != list(range(len(point.repeats))):
            raise UsageError(f"{file} is damaged: the repeats of point {point.id} are not numbered from 0.")
    if len({point.id for point in run.points}) < len(run.points):
        raise UsageError(f"{file} is damaged: two points have the same id.")
    run.path = str(file.parent.absolute())
    return run


def save_run(run: Run, known: dict[str, bytes] | None = None) -> None:
    """`known` keeps each point's JSON between calls, by id. Its owner removes each point that changes."""
    known = {} if known is None else known
    rest = msgspec.to_builtins(msgspec.structs.replace(run, points=[]))
    del rest["path"]
    # Only a key of the run itself is indented by one space.
    head, _, tail = _json(rest).partition(b'\n "points": []')
    with replacing(Path(run.path, RUN_FILE)) as file:
        file.write(head + b'\n "points": [')
        for index, point in enumerate(run.points):
            if point.id not in known:
                known[point.id] = (b"\n" + _json(point)).replace(b"\n", b"\n  ")
            file.writelines((b"," if index else b"", known[point.id]))
        file.write(b"\n ]" + tail + b"\n")


def _json(value: object) -> bytes:
    try:
        data = msgspec.json.encode(value)
    except UnicodeEncodeError:  # a file name that is not UTF-8, in a setting
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        data = msgspec.json.encode(json.loads(text.encode(errors="replace")))
    return msgspec.json.format(data, indent=1)


def new_folder(model: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", Path(model).name, flags=re.ASCII).strip("-.")[:60] or "model"
    stem = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}")
    folder, attempt = stem, 1
    while True:
        try:
            stem.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder
        except OSError as error:
            raise UsageError(
                f"cannot make a run folder in ./runs: {error.strerror}. Choose one with --out."
            ) from None
        attempt += 1
        folder = stem.with_name(f"{stem.name}-{attempt}")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The kernel frees the lock when its holder dies, so none is stale."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(folder / LOCK_FILE, "ab", buffering=0))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another run is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot write the run folder {folder}: {error.strerror}. Choose another --out."
            ) from None
        stack.callback(release_reserve, folder)
        with contextlib.suppress(OSError):
            lock.write(bytes(RESERVE_BYTES))
        yield


def release_reserve(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.truncate(folder / LOCK_FILE, 0)
