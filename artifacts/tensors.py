"""Tensors in Parquet: one row each, streamed out and fetched one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from opgap.artifacts.parquet import from_table, noticing_damage, open_parquet, schema_of, to_table

TensorKind = Literal["operator", "node", "symbolic", "input", "output", "tapped_output"]
# Small tensors share a row group, since every reader first parses a footer that lists them all.
# As a file grows, so do its groups: at 2 GB, that footer would take longer than any of them.
_LEAST_GROUP_BYTES, _MOST_GROUP_BYTES = 256 << 10, 8 << 20
_LARGE_FILE_BYTES = 64 << 20
_GROUPS_PER_LARGE_FILE = 64


class TensorKey(NamedTuple):
    kind: TensorKind
    sample: int
    debug_handle: int | None
    output_index: int


_KEY_COLUMNS = list(TensorKey._fields)


@dataclass(frozen=True)
class TensorRow:
    debug_handle: int | None
    output_index: int
    node_id: str | None
    sample: int
    kind: TensorKind
    dtype: str
    shape: tuple[int, ...]
    scale: float | None
    zero_point: int | None
    min: float | None
    max: float | None
    nan_count: int
    data: bytes

    def to_numpy(self, dequantize: bool = True) -> npt.NDArray[Any]:
        """The values. NumPy has no bfloat16, so that is widened to float32, exactly."""
        values: npt.NDArray[Any]
        if self.dtype == "bfloat16":
            values = (np.frombuffer(self.data, "<u2").astype("<u4") << 16).view("<f4")
        else:
            values = np.frombuffer(self.data, np.dtype(self.dtype).newbyteorder("<")).copy()
        if dequantize and self.scale is not None:
            values = (values.astype(np.float32) - (self.zero_point or 0)) * np.float32(self.scale)
        return values.reshape(self.shape)


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


class TensorWriter(_Closing):
    def __init__(self, path: Path) -> None:
        self._writer = pq.ParquetWriter(
            path,
            schema_of(TensorRow),
            compression="lz4",
            use_dictionary=False,
            write_statistics=["debug_handle", "sample"],
            write_page_checksum=True,
        )
        self._pending: list[TensorRow] = []
        self._pending_bytes = self._total_bytes = 0

    def write(self, row: TensorRow) -> None:
        if self._pending_bytes + len(row.data) > _group_bytes(self._total_bytes):
            self._flush()
        self._total_bytes += len(row.data)
        self._pending.append(row)
        self._pending_bytes += len(row.data)

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(to_table(TensorRow, self._pending))
        self._pending, self._pending_bytes = [], 0


def _group_bytes(written: int) -> int:
    if written < _LARGE_FILE_BYTES:
        return _LEAST_GROUP_BYTES
    return min(written // _GROUPS_PER_LARGE_FILE, _MOST_GROUP_BYTES)


class TensorReader(_Closing):
    """Finds tensors by key. It reads every key first, so it suits many lookups."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, open_parquet(path)
        metadata = self._file.metadata
        places = (
            (group, row)
            for group in range(metadata.num_row_groups)
            for row in range(metadata.row_group(group).num_rows)
        )
        with noticing_damage(path):
            self._places = dict(
                zip(_keys(self._file.read(_KEY_COLUMNS, use_threads=False)), places, strict=True)
            )
        self._last_group: tuple[int, pa.Table] = (-1, None)

    def get(self, key: TensorKey) -> TensorRow | None:
        if key not in self._places:
            return None
        group, row = self._places[key]
        if group != self._last_group[0]:
            with noticing_damage(self._path):
                self._last_group = group, self._file.read_row_group(group, use_threads=False)
        return _row(self._last_group[1], row)

    def sequence(self, kind: TensorKind, sample: int) -> list[TensorRow]:
        """A sample's inputs or outputs, in order."""
        rows: list[TensorRow] = []
        while (row := self.get(TensorKey(kind, sample, None, len(rows)))) is not None:
            rows.append(row)
        return rows

    def close(self) -> None:
        self._file.close()


def read_tensor(
    path: Path | pa.NativeFile, handle: int, sample: int, output_index: int
) -> TensorRow | None:
    """One operator's tensor, found from the footer's statistics alone."""
    with open_parquet(path) as file, noticing_damage(path):
        metadata = file.metadata
        leaves = [file.schema.column(i).path for i in range(metadata.num_columns)]
        samples, handles = leaves.index("sample"), leaves.index("debug_handle")
        for group in range(metadata.num_row_groups):
            column = metadata.row_group(group).column
            if _may_hold(column(samples), sample) and _may_hold(column(handles), handle):
                keys = _keys(file.read_row_group(group, _KEY_COLUMNS, use_threads=False))
                for index, key in enumerate(keys):
                    if key[1:] == (sample, handle, output_index) and key.kind != "node":
                        return _row(file.read_row_group(group, use_threads=False), index)
    return None


def _may_hold(column: pq.ColumnChunkMetaData, value: int) -> bool:
    statistics = column.statistics
    return bool(statistics and statistics.has_min_max and statistics.min <= value <= statistics.max)


def _keys(table: pa.Table) -> Iterator[TensorKey]:
    return map(TensorKey, *(table[name].to_pylist() for name in _KEY_COLUMNS))


def _row(table: pa.Table, index: int) -> TensorRow:
    return from_table(TensorRow, table.slice(index, 1))[0]
