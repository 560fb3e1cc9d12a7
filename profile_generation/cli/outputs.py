"""The files that `--json` and its like name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from profile_generation.errors import UsageError

_RUN_FILES = ("run.json", "results.csv", "report.html", "config.yaml")


def output_paths(given: Mapping[str, str | None], inputs: Iterable[str | None]) -> dict[str, Path]:
    """The file to write for each flag that was given. None may replace an input or another output."""
    paths = [Path(os.path.expanduser(name)) for name in inputs if name]
    taken = {path.resolve() for path in paths + [path / name for path in paths for name in _RUN_FILES]}
    outputs = {}
    for name, file in given.items():
        if file is None:
            continue
        path = outputs[name] = Path(os.path.expanduser(file))
        if path.is_dir() or path.resolve() in taken:
            raise UsageError(
                f"--{name} {file}: that is a folder, an input or another output. Name a new file."
            )
        taken.add(path.resolve())
    return outputs


def write_output(name: str, path: Path, text: str) -> None:
    from profile_generation.store.files import write_text

    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_text(text, encoding="utf-8", errors="replace")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text)
    except OSError as error:
        raise UsageError(f"--{name}: cannot write {path}: {error.strerror}. Choose another file.") from None
