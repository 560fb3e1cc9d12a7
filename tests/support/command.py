"""Runs the product as a user does."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: Environments and programs that tests build once and keep.
CACHE = ROOT / ".cache"


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def run(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def points(self):
        return self.run["points"]

    @property
    def rows(self):
        with open(self.folder / "results.csv", newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


def command_line(*arguments):
    return [sys.executable, "-m", "profile_generation", *map(str, arguments)]


def environment(extra=None):
    """With the repository importable, so that `--backend tests.support.engines:Name` works."""
    return {**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "2000", **(extra or {})}


def cli(cwd, *arguments, env=None, timeout=400):
    """Any command. `Finished.folder` is `cwd/run`, so pass `--out run` to read results from it."""
    done = subprocess.run(
        command_line(*arguments),
        cwd=cwd,
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return Finished(done.returncode, done.stdout, done.stderr, Path(cwd) / "run")


def measure(cwd, *arguments, **options):
    """A measuring command that saves in `cwd/run`."""
    return cli(cwd, *arguments, "--out", "run", **options)
