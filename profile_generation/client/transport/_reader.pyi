from typing import Any

def read_ready(
    ready: list[tuple[int, int]],
    inboxes: dict[int, bytearray],
    offset_ns: int,
    lag_ns: int,
    others: list[tuple[int, int]],
    unusual: list[tuple[int, Any]],
    /,
) -> tuple[int, int]:
    """Read once from each ready socket that has an inbox. Returns the bytes kept, and the new worst lag.

    The sockets without one are added to `others`, unread. A read that is not plain is added to `unusual`, with
    its socket's number and in the form that `recvmsg` returns.
    """

def unpack(inbox: bytearray, /) -> tuple[list[bytes], list[bytes], bytearray]:
    """An inbox's events as columns: their names, their data, and three 64-bit times for each."""
