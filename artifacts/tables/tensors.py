"""Tensors in Parquet: one row each, streamed out and fetched one at a time."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from opgap.artifacts.keys import digest
from opgap.artifacts.migrations import VALUES
from opgap.artifacts.tables.parquet import (
    from_table,
    noticing_damage,
    open_parquet,
    schema_of,
    to_table,
)
from opgap.configs.targets import FORWARD

TensorKind = Literal["operator", "node", "symbolic", "input", "output", "tapped_output", "state"]
# Small tensors share a row group, since every reader first parses a footer that lists them all.
# As a file grows, so do its groups: at 2 GB, that footer would take longer than any of them.
_LEAST_GROUP_BYTES, _MOST_GROUP_BYTES = 256 << 10, 8 << 20
_LARGE_FILE_BYTES = 64 << 20
_GROUPS_PER_LARGE_FILE = 64
# Operators are read in order, but each layer also goes back to its mask and its residual.
_RECENT_GROUPS = 3


class TensorKey(NamedTuple):
    kind: TensorKind
    sample: int
    debug_handle: int | None
    output_index: int
    call: int = 0


_KEY_COLUMNS = list(TensorKey._fields)
_WRITING = {
    "compression": "zstd",
    "write_page_checksum": True,
    "use_dictionary": False,
    "write_statistics": ["debug_handle", "sample"],
}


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
    call: int = 0
    method: str = FORWARD
    changed_axis: int | None = None
    changed_rows: tuple[int, ...] | None = None
    """Of state: `data` has only these, and the others are as before the call."""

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


def values_digest(*paths: Path) -> str:
    """Of the tensors alone, whatever wrote their files."""

    def chunks() -> Iterator[bytes]:
        for number, path in enumerate(paths):
            with TensorReader(path) as reader:
                for it in reader.rows():
                    yield repr((number, it.sample, it.call, it.method, it.dtype, it.shape)).encode()
                    yield it.data

    return VALUES + digest(chunks())


class TensorWriter(contextlib.ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        writer = pq.ParquetWriter(path, schema_of(TensorRow), **_WRITING)
        self._writer = self.enter_context(writer)
        self.callback(self._flush)
        self._pending: list[TensorRow] = []
        self._pending_bytes = self._total_bytes = 0

    def write(self, row: TensorRow) -> None:
        if self._pending_bytes + len(row.data) > _group_bytes(self._total_bytes):
            self._flush()
        self._total_bytes += len(row.data)
        self._pending.append(row)
        self._pending_bytes += len(row.data)

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(to_table(TensorRow, self._pending))
        self._pending, self._pending_bytes = [], 0


def _group_bytes(written: int) -> int:
    if written < _LARGE_FILE_BYTES:
        return _LEAST_GROUP_BYTES
    return min(written // _GROUPS_PER_LARGE_FILE, _MOST_GROUP_BYTES)


class TensorReader(contextlib.ExitStack):
    """Finds tensors by key. It reads every key first, so it suits many lookups."""

    def __init__(self, path: Path | pa.NativeFile) -> None:
        super().__init__()
        self._path, self._file = path, self.enter_context(open_parquet(path))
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
        read = functools.partial(self._file.read_row_group, use_threads=False)
        self._group = functools.lru_cache(_RECENT_GROUPS)(read)

    def __contains__(self, key: TensorKey) -> bool:
        return key in self._places

    def rows(self) -> Iterator[TensorRow]:
        return filter(None, map(self.get, self._places))

    def get(self, key: TensorKey) -> TensorRow | None:
        if key not in self._places:
            return None
        group, row = self._places[key]
        with noticing_damage(self._path):
            table = self._group(group)
        return _row(table, row)

    def sequence(self, kind: TensorKind, sample: int, call: int = 0) -> list[TensorRow]:
        """One call's inputs or outputs, in order."""
        rows: list[TensorRow] = []
        while (row := self.get(TensorKey(kind, sample, None, len(rows), call))) is not None:
            rows.append(row)
        return rows

    def state(self, sample: int) -> Iterator[TensorRow]:
        for group, rows in self._state_rows[sample].items():
            with noticing_damage(self._path):
                table = self._file.read_row_group(group, use_threads=False)
            yield from from_table(TensorRow, table.take(rows))

    @functools.cached_property
    def _state_rows(self) -> dict[int, dict[int, list[int]]]:
        """By sample and group."""
        found: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for key, (group, row) in self._places.items():
            if key.kind == "state":
                found[key.sample][group].append(row)
        return found


def read_tensor(
    path: Path | pa.NativeFile, handle: int, sample: int, output_index: int, call: int = 0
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
                    if key[1:] == (sample, handle, output_index, call) and key.kind != "node":
                        return _row(file.read_row_group(group, use_threads=False), index)
    return None


def _may_hold(column: pq.ColumnChunkMetaData, value: int) -> bool:
    statistics = column.statistics
    return bool(statistics and statistics.has_min_max and statistics.min <= value <= statistics.max)


def _keys(table: pa.Table) -> Iterator[TensorKey]:
    return map(TensorKey, *(column.to_pylist() for column in table.columns))


def _row(table: pa.Table, index: int) -> TensorRow:
    return from_table(TensorRow, table.slice(index, 1))[0]
