"""The compiled reader, where the install could build it. Without it every read takes the general way."""

from __future__ import annotations

import struct
from array import array
from typing import Any

from profile_generation.client.body import Events

try:
    from profile_generation.client.transport import _reader

    compiled: Any = _reader
except ImportError:
    compiled = None

_HEAD = struct.Struct("qqqq")


class Inbox(bytearray):
    """Where the compiled reader keeps one connection's plain reads. `_reader.c` says what those are."""

    __slots__ = ()

    def __init__(self, latest_ns: int) -> None:
        super().__init__(_HEAD.pack(latest_ns, 0, 0, 0))

    def head(self) -> tuple[int, int, int, int]:
        """The stamp of the last read, the reads' worst lag, the bytes kept, and the number of reads."""
        return _HEAD.unpack_from(self)

    def events(self) -> Events:
        names, datas, stamps = compiled.unpack(self)
        return names, datas, array("q", stamps)
