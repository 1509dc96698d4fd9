"""Tensors in Parquet: one row each, streamed out and fetched one at a time."""

from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from opgap.artifacts.parquet import from_table, open_parquet, schema_of, to_table

TensorKind = Literal["operator", "node", "symbolic", "input", "output", "tapped_output"]
# Small tensors share a row group, since the file's footer grows with the number of groups.
_ROW_GROUP_BYTES = 256 * 1024


class TensorKey(NamedTuple):
    kind: TensorKind
    sample: int
    debug_handle: int | None
    output_index: int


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
        )
        self._pending: list[TensorRow] = []
        self._pending_bytes = 0

    def write(self, row: TensorRow) -> None:
        if self._pending_bytes + len(row.data) > _ROW_GROUP_BYTES:
            self._flush()
        self._pending.append(row)
        self._pending_bytes += len(row.data)

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(to_table(TensorRow, self._pending))
        self._pending, self._pending_bytes = [], 0


class TensorReader(_Closing):
    """Finds tensors by key. It reads every key first, so it suits many lookups."""

    def __init__(self, path: Path) -> None:
        self._file = open_parquet(path)
        metadata = self._file.metadata
        places = (
            (group, row)
            for group in range(metadata.num_row_groups)
            for row in range(metadata.row_group(group).num_rows)
        )
        keys = self._file.read(columns=list(TensorKey._fields), use_threads=False).to_pylist()
        self._places = {TensorKey(**key): place for key, place in zip(keys, places, strict=True)}
        self._last_group: tuple[int, list[TensorRow]] = (-1, [])

    def get(self, key: TensorKey) -> TensorRow | None:
        if key not in self._places:
            return None
        group, row = self._places[key]
        if group != self._last_group[0]:
            self._last_group = group, _read_group(self._file, group)
        return self._last_group[1][row]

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
    with open_parquet(path) as file:
        wanted = {"debug_handle": handle, "sample": sample}
        leaves = [file.schema.column(i).path for i in range(file.metadata.num_columns)]
        columns = [(leaves.index(name), value) for name, value in wanted.items()]
        for group in range(file.num_row_groups):
            metadata = file.metadata.row_group(group)
            if all(_may_hold(metadata.column(column), value) for column, value in columns):
                for row in _read_group(file, group):
                    found = row.debug_handle, row.sample, row.output_index, row.node_id
                    if found == (handle, sample, output_index, None):
                        return row
    return None


def _may_hold(column: pq.ColumnChunkMetaData, value: int) -> bool:
    statistics = column.statistics
    return bool(statistics and statistics.has_min_max and statistics.min <= value <= statistics.max)


def _read_group(file: pq.ParquetFile, group: int) -> list[TensorRow]:
    return from_table(TensorRow, file.read_row_group(group, use_threads=False))
