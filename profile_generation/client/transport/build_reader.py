"""Compiles the optional reader. An install does so, and goes on without it if that fails.

After editing `_reader.c`, run `python -m profile_generation.client.transport.build_reader`.
"""

from __future__ import annotations

import importlib
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path
from typing import Any

_HOME = Path(__file__).resolve().parent


def source_checksum() -> int:
    """A library carries this of the source that it was built from."""
    return zlib.crc32((_HOME / "_reader.c").read_bytes())


def build(folder: Path, *flags: str) -> Path:
    """The library's path. Raises OSError, with the compiler's words, if it cannot be built here."""
    if sys.platform != "linux":
        raise OSError("only Linux has the kernel stamps that it reads")
    library = folder / "_reader.abi3.so"
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", "-shared", "-fPIC", *flags]
    command += [f"-DSOURCE_CHECKSUM={source_checksum()}LL"]
    command += [f"-I{sysconfig.get_path('include')}", str(_HOME / "_reader.c"), "-o", str(library)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(done.stderr.strip() or f"{command[0]} failed")
    return library


def get_build_hook() -> type:
    """Hatchling calls this by name. It is installed only while a package is built."""
    hooks: Any = importlib.import_module("hatchling.builders.hooks.plugin.interface")

    class ReaderHook(hooks.BuildHookInterface):  # type: ignore[misc]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            self._scratch = tempfile.TemporaryDirectory()
            try:
                library = build(_HOME if version == "editable" else Path(self._scratch.name))
            except OSError as error:
                self.app.display_warning(f"The HTTP client will do without its compiled reader: {error}")
                return
            if version != "editable":
                build_data["force_include"][str(library)] = "/".join([*_HOME.parts[-3:], library.name])
                build_data.update(pure_python=False, infer_tag=True)

        def finalize(self, *_: object) -> None:
            self._scratch.cleanup()

    return ReaderHook


if __name__ == "__main__":
    try:
        print(build(_HOME))
    except OSError as error:
        sys.exit(f"The reader needs a C compiler and Python's headers: {error}")
