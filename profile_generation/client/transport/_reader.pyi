from typing import Any

def source_checksum() -> int:
    """That of `_reader.c`, as it was when this library was built."""

def new_inboxes() -> object:
    """A closed inbox for every socket."""

def open_inbox(inboxes: object, fd: int, latest_ns: int, /) -> None:
    """Keep this socket's reads from now on. A stamp before `latest_ns` is not sound."""

def empty_inbox(inboxes: object, fd: int, stays_open: bool, /) -> list[tuple[bytes, int, int, int, bool]]:
    """Remove and return the reads, as the fields of some `KeptReads`."""

def read_ready(
    inboxes: object,
    ready: list[tuple[int, int]],
    is_behind: bool,
    offset_ns: int,
    lag_ns: int,
    others: list[tuple[int, int]],
    odd: list[tuple[int, tuple[bytes, int, bool]]],
    unkept: list[tuple[int, Any]],
    /,
) -> tuple[int, int]:
    """Read once from each ready socket whose inbox is open. Returns the bytes kept, and the new worst lag.

    The other sockets are added to `others`, unread. An odd read is added to `odd`: its bytes, its stamp, and
    whether it looks like the end, being plain up to a last chunk with no odd read before it in the inbox. A read
    without a sound stamp is added to `unkept`, in the form that `recvmsg` returns. That and an end close the inbox.
    If `is_behind`, the sockets whose inbox was opened lately are read as well, since they may have a first token.
    """

def unpack(kept: bytes, /) -> tuple[list[bytes], list[bytes], bytearray]:
    """The events of an inbox's reads as columns: their names, their data, and three 64-bit times for each."""
