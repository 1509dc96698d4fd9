"""Opens opgap's Parquet files, and stores lists of dataclasses as tables."""

import contextlib
import dataclasses
import functools
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from opgap.artifacts.formats import FORMAT, StoreError, require_known_format

RowT = TypeVar("RowT")
_FORMAT_KEY = b"opgap.format"
_COLUMN_TYPES = {
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bool: pa.bool_(),
    bytes: pa.large_binary(),
}


@functools.cache
def schema_of(row_type: type) -> pa.Schema:
    columns = [(name, _column_type(hint)) for name, hint in typing.get_type_hints(row_type).items()]
    return pa.schema(columns, metadata={_FORMAT_KEY: str(FORMAT)})


def to_table(row_type: type, rows: Sequence[object]) -> pa.Table:
    schema = schema_of(row_type)
    columns = {name: [getattr(row, name) for row in rows] for name in schema.names}
    return pa.Table.from_pydict(columns, schema)


def from_table(row_type: type[RowT], table: pa.Table) -> list[RowT]:
    known = {field.name for field in dataclasses.fields(row_type)}  # type: ignore[arg-type]
    return [
        row_type(**{name: _frozen(value) for name, value in row.items() if name in known})
        for row in table.to_pylist()
    ]


def write_rows(path: Path, row_type: type[RowT], rows: Sequence[RowT]) -> None:
    pq.write_table(to_table(row_type, rows), path, write_page_checksum=True)


def read_table(path: Path | pa.NativeFile) -> pa.Table:
    with open_parquet(path) as file, noticing_damage(path):
        return file.read(use_threads=False)


def read_rows(path: Path | pa.NativeFile, row_type: type[RowT]) -> list[RowT]:
    with noticing_damage(path):
        return from_table(row_type, read_table(path))


def open_parquet(path: Path | pa.NativeFile) -> pq.ParquetFile:
    with noticing_damage(path):
        # Reading ahead takes threads, whose locks a fork would inherit. Only S3 gains by it.
        is_remote = not isinstance(path, Path)
        file = pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=is_remote)
        require_known_format(int(file.metadata.metadata[_FORMAT_KEY]), path)
    return file


@contextlib.contextmanager
def noticing_damage(path: Path | pa.NativeFile) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        what = path if isinstance(path, Path) else "A table in the store"
        raise StoreError(f"{what} is missing or damaged. 'opgap rerun' builds it again.") from error


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _column_type(hint: Any) -> pa.DataType:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _column_type(arguments[0])
    if origin is tuple:
        return pa.list_(_column_type(arguments[0]))
    return pa.string() if origin is typing.Literal else _COLUMN_TYPES[hint]
