"""The rows of a Parquet file, a few at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from profile_generation.errors import UsageError
from profile_generation.workload.datasets.json_rows import Decode, parse
from profile_generation.workload.datasets.source import BLOCK_BYTES

_BATCH_BYTES, _MOST_BATCH_ROWS = 4 << 20, 1024


class ParquetRows:
    """`Rows` of Parquet. Each is copied to `spool` as JSON, so that it can be read again alone."""

    def __init__(self, path: str, file: IO[bytes], spool: IO[bytes]) -> None:
        self._path, self._file, self._spool, self._number = path, file, spool, 0

    def read(self, offset: int, length: int) -> Any:
        self._spool.seek(offset)
        return parse(self._spool.read(length))

    def where(self) -> str:
        return f"row {self._number}"

    def scan(self, decode: Decode = parse) -> Iterator[tuple[int, int, Any]]:
        offset = self._spool.seek(0)
        for number, row in enumerate(self._rows(), 1):
            self._number = number
            data = msgspec.json.encode(_without_nulls(row), enc_hook=str)
            self._spool.write(data)
            yield offset, len(data), decode(data)
            offset += len(data)

    def _rows(self) -> Iterator[dict[str, Any]]:
        try:
            import pyarrow
            import pyarrow.parquet
        except ImportError:
            raise UsageError(
                f"{self._path} is a Parquet file, and reading one takes pyarrow. "
                f"Run: {sys.executable} -m pip install 'pyarrow>=14'"
            ) from None
        try:
            table = pyarrow.parquet.ParquetFile(self._file, buffer_size=BLOCK_BYTES, pre_buffer=False)
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                for batch in table.iter_batches(
                    min(max(rows, 1), _MOST_BATCH_ROWS), [index], use_threads=False
                ):
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = str(error).strip().rstrip(".")
            raise UsageError(f"{self._path} is a broken Parquet file: {cause}. Fetch it again.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each row the fields of all the others, as nulls, which a server would refuse."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
