"""Sweeps in the background, and the processes that they start."""

import contextlib
import secrets
import subprocess
import time

import psutil

from tests.support.command import command_line, environment

_TAG = "PROFILE_GENERATION_TEST_TAG"


def wait_until(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


class Tag:
    """Marks a process and all its descendants, independently of how the product tracks them."""

    def __init__(self):
        self.env = {_TAG: secrets.token_hex(8)}

    def processes(self, word=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_TAG) == self.env[_TAG] and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


class Background:
    def __init__(self, cwd, *arguments, **popen):
        self._tag = Tag()
        popen = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **popen}
        command = command_line(*arguments, "--out", "run")
        self.process = subprocess.Popen(command, cwd=cwd, env=environment(self._tag.env), **popen)

    def family(self, word=""):
        """Its living processes, with `word` in their command line."""
        return self._tag.processes(word)

    def workers(self):
        return self.family("boot.py")

    def monitors(self):
        return self.family("monitor.main")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self._tag.kill_all()
