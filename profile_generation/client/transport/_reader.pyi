from typing import Any

def source_checksum() -> int:
    """That of `_reader.c`, as it was when this library was built."""

def new_inboxes() -> object:
    """A closed inbox for every socket."""

def open_inbox(inboxes: object, fd: int, latest_ns: int, /) -> None:
    """Keep this socket's plain reads from now on. One that is stamped before `latest_ns` is not plain."""

def empty_inbox(inboxes: object, fd: int, stays_open: bool, /) -> tuple[bytes, int, int, int] | None:
    """Remove and return any reads, as the fields of `PlainReads`."""

def read_ready(
    inboxes: object,
    ready: list[tuple[int, int]],
    is_behind: bool,
    offset_ns: int,
    lag_ns: int,
    others: list[tuple[int, int]],
    unusual: list[tuple[int, Any]],
    /,
) -> tuple[int, int]:
    """Read once from each ready socket whose inbox is open. Returns the bytes kept, and the new worst lag.

    The other sockets are added to `others`, unread. A read that is not plain closes its inbox and is added to
    `unusual`, with its socket's number and in the form that `recvmsg` returns. If `is_behind`, the sockets whose
    inbox was opened lately are read as well, since they may have a first token.
    """

def unpack(kept: bytes, /) -> tuple[list[bytes], list[bytes], bytearray]:
    """The events of an inbox's reads as columns: their names, their data, and three 64-bit times for each."""
