"""Runs the product in a pseudo-terminal, and reads the screen as a person would."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import termios
from dataclasses import dataclass

import pyte

from tests.support.command import command_line, environment


@dataclass
class Seen:
    status: int
    #: What is left on the screen at the end.
    lines: list[str]
    #: Each line that was there only for a while.
    live: list[str]

    @property
    def text(self):
        return "\n".join(self.lines)


def on_screen(cwd, *arguments, columns=80):
    """The emulated screen is wider than the command is told, so that a line that is too long shows as one."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
    screen = pyte.Screen(2 * columns, 500)
    stream, ever = pyte.ByteStream(screen), {}

    def line(row):
        return "".join(screen.buffer[row][column].data for column in range(screen.columns)).rstrip()

    env = environment({"COLUMNS": "", "TERM": "xterm"})
    with subprocess.Popen(
        command_line(*arguments), cwd=cwd, env=env, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux says EIO once the other end has closed.
            while data := os.read(ours, 65536):
                for part in data.splitlines(keepends=True):
                    stream.feed(part)
                    ever[line(screen.cursor.y)] = None
    os.close(ours)
    lines = "\n".join(map(line, range(screen.lines))).rstrip().splitlines()
    return Seen(process.returncode, lines, [each for each in ever if each and each not in lines])
