"""The compiled reader, where the install could build it. Without it every read takes the general way."""

from __future__ import annotations

import importlib
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from profile_generation.client.body import Events, Piece
from profile_generation.client.transport.build_reader import source_checksum

_ENTRY = struct.Struct("qqqii")


def _load_reader() -> Any:
    """None unless it was built from today's source. An editable install keeps its library when the source changes."""
    try:
        reader = importlib.import_module(f"{__package__}._reader")
        return reader if reader.source_checksum() == source_checksum() else None
    except (ImportError, AttributeError, OSError):
        return None


compiled = _load_reader()


@dataclass(slots=True)
class KeptReads:
    """From one socket's inbox: some plain reads in a row, or one odd read. `_reader.c` says which is which."""

    kept: bytes
    last_ns: int
    worst_lag_ns: int
    count: int
    is_plain: bool

    def events(self) -> Events:
        names, datas, stamps = compiled.unpack(self.kept)
        return names, datas, array("q", stamps)

    def one_by_one(self) -> Iterator[Piece]:
        """The reads as Python would have made them."""
        end = 0
        for _ in range(self.count):
            time_ns, lag_ns, recent_lag_ns, size, _ = _ENTRY.unpack_from(self.kept, end)
            end += _ENTRY.size + size
            yield self.kept[end - size : end], time_ns, lag_ns, recent_lag_ns
