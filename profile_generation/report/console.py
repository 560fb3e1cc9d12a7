"""Lines for the terminal. Results go to stdout and everything else to stderr; neither has to stay open."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import threading
from collections.abc import Sequence
from typing import TextIO

from rich.cells import cell_len, set_cell_size

from profile_generation.protocol.scrubbing import plain

#: The width where there is no terminal: a pipe gets whole lines, for grep.
UNLIMITED = 1_000_000
_NARROWEST = 40
_ERASE_BELOW = "\r\x1b[J"
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
#: A remedy's command at the end of a line, with no prose after it.
_LAST_COMMAND = re.compile(r"(?<= )\S+ -m (?:pip|venv) (?!.*[,.;] ).*[^.]$")
#: Engines' output is shown from other threads.
_lock = threading.RLock()
#: The lines that stay beneath all others, and are drawn again as they change.
_live: list[str] = []


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except ValueError:  # closed
        return False


def can_redraw() -> bool:
    return is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb"


def width() -> int:
    """The columns that a line may take. Behind `| tee`, stderr still knows the terminal."""
    known = [int(stated)] if (stated := os.environ.get("COLUMNS", "")).isdecimal() else []
    for stream in filter(is_terminal, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            known.append(os.get_terminal_size(stream.fileno()).columns)
    return max(_NARROWEST, min(filter(None, known), default=UNLIMITED))


def wrapped(line: str, columns: int) -> list[str]:
    """One line as several, broken at spaces. Only a word that is too long by itself is cut."""
    if cell_len(line) <= columns:
        return [line]
    from rich.console import Console
    from rich.text import Text

    return [part.plain.rstrip() for part in Text(line).wrap(Console(file=io.StringIO()), columns)]


def folded(text: str, hang: int = 0) -> str:
    """The text within the terminal's width. What goes on from a line keeps its indent, and `hang` more."""
    columns, lines = width(), []
    for line in plain(text).expandtabs().split("\n"):
        indent = min(len(line) - len(line.lstrip(" ")) + hang, columns // 2)
        command = _LAST_COMMAND.search(line) if cell_len(line) > columns else None
        line = line[: command.start()].rstrip() if command else line
        first, *rest = wrapped(line, columns)
        rest = wrapped(line[len(first) :].lstrip(), columns - indent) if rest else []
        lines += [first, *(" " * indent + part for part in rest)]
        if command:
            lines.append(folded_command(command[0], indent + 2))
    return "\n".join(lines)


def folded_command(command: str, indent: int = 2) -> str:
    """A shell command within the terminal's width, which still runs when it is copied."""
    room, lines = width() - len("' \\"), [" " * indent]
    for word in _SHELL_WORD.findall(plain(command)):
        if lines[-1].strip() and cell_len(f"{lines[-1]} {word}") > room:
            lines[-1:] = [f"{lines[-1]} \\", " " * indent]
        elif lines[-1].strip():
            lines[-1] += " "
        quote = ""
        for character in word:
            if (
                cell_len(lines[-1] + character) > room
            ):  # A word goes on without an indent, and outside quotes.
                lines[-1:] = [f"{lines[-1]}{quote}\\", quote]
            lines[-1] += character
            if character in "'\"" and quote in ("", character):
                quote = "" if quote else character
    return "\n".join(lines)


def cut(line: str, columns: int) -> str:
    """One line of at most `columns`, which ends in `…` if it was longer."""
    line = " ".join(plain(line).expandtabs(1).splitlines())
    return line if cell_len(line) <= columns else set_cell_size(line, max(columns - 1, 0)).rstrip() + "…"


def styled(text: str, style: str) -> str:
    """Text for stdout in "bold" or "dim", where a terminal wants that."""
    if not is_terminal(sys.stdout) or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[{1 if style == 'bold' else 2}m{text}\x1b[0m"


def _send(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, errors="replace").decode(encoding))
        stream.flush()
    except (OSError, ValueError):
        # A reader that went away must not end a sweep, now or at the interpreter's last flush.
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def show_live(lines: Sequence[str]) -> None:
    """Replace the live lines. The cursor waits at their start, so erasing them works even after a resize."""
    with _lock:
        if lines or _live:
            _live[:], columns = lines, width() - 1
            back_up = f"\x1b[{len(lines) - 1}A" if len(lines) > 1 else ""
            _send(sys.stderr, _ERASE_BELOW + "\n".join(cut(line, columns) for line in lines) + f"\r{back_up}")


def write(stream: TextIO | None, text: str) -> None:
    """Write lines as they are, above the live ones."""
    with _lock:
        live = list(_live)
        show_live([])
        _send(stream, text + "\n")
        show_live(live)


def say(text: str, hang: int = 0) -> None:
    write(sys.stdout, folded(text, hang))


def note(text: str) -> None:
    write(sys.stderr, folded(text))
