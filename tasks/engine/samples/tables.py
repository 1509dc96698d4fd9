"""The rows of a CSV, TSV, JSON Lines or Parquet file."""

import csv
import io
import json
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from statistics import mode
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from opgap.configs.text import read_text
from opgap.tasks.engine.errors import InputError

Rows = dict[str, dict[str, Any]]
"""By where each one is, as in 'dev.tsv, line 3'."""
_DELIMITERS = "\t,;|"
_LINES_LOOKED_AT = 50


def read_rows(file: Path) -> Rows:
    readers = {".parquet": _parquet, ".jsonl": _json_lines, ".ndjson": _json_lines}
    rows = {
        f"{file.name}, {place}": {_tidy(name): _tidy(value) for name, value in row.items()}
        for place, row in readers.get(file.suffix.lower(), _delimited)(file)
    }
    if not rows:
        raise InputError(f"{file} has no rows. Write a header, and then a row for each sample.")
    return rows


def as_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _tidy(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return unicodedata.normalize("NFC", value.replace("\ufeff", "")).strip()


def _parquet(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        rows = pq.ParquetFile(file).read(use_threads=False).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file} cannot be read: {error} Save it again.") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            row = json.loads(line) if _tidy(line) else {}
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise InputError(f"{file}, line {number} is no JSON object. Write one on each line.")
        if row:
            yield f"line {number}", row


def _delimited(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    text = read_text(file)
    start = "".join(text.splitlines(keepends=True)[:_LINES_LOOKED_AT])
    # Sentences are full of commas, so it is the one that gives most rows the same width.
    delimiter = max(_DELIMITERS, key=lambda it: _evenness(start, it))
    if delimiter not in start or (
        file.suffix.lower() == ".tsv" and _evenness(start, delimiter) < 0.9
    ):
        delimiter = "\t" if file.suffix.lower() == ".tsv" else ","
    try:
        rows = _split(text, delimiter, strict=True)
    except csv.Error as error:
        if delimiter != "\t":
            raise InputError(f"{file} has a stray quote: {error}. Save it as CSV again.") from None
        # As in GLUE's files, where a quote is a character like any other.
        rows = _split(text, delimiter, quoting=csv.QUOTE_NONE)
    if not rows:
        return
    usual = mode(map(_filled, rows.values()))
    # What stands above the header, such as a title, has fewer cells.
    first = next(line for line, row in rows.items() if _filled(row) >= min(usual, 2))
    names = [_tidy(name) or f"column {at}" for at, name in enumerate(rows[first], 1)]
    has_header = not any(as_number(name) is not None for name in names) or not _tidy(rows[first][0])
    names = names if has_header else [f"column {at}" for at in range(1, len(names) + 1)]
    if len({*names}) < len(names):
        raise InputError(f"{file}, line {first} names a column twice. Is the header missing?")
    for line, row in rows.items():
        if line >= first + has_header and row != rows[first] * has_header:
            if any(map(_tidy, row[len(names) :])):
                raise InputError(
                    f"{file}, line {line} has {len(row)} cells, and the header {len(names)}."
                    f" Put a text with {delimiter!r} in it between double quotes."
                )
            yield f"line {line}", dict(zip(names, row, strict=False))


def _split(text: str, delimiter: str, **options: Any) -> dict[int, list[str]]:
    """The rows that have anything in them, by the line that each ends on."""
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **options)
    return {reader.line_num: row for row in reader if _filled(row)}  # noqa: B035


def _filled(row: list[str]) -> int:
    return sum(bool(_tidy(cell)) for cell in row)


def _evenness(text: str, delimiter: str) -> float:
    widths = [*map(len, _split(text, delimiter).values())] or [1]
    return widths.count(mode(widths)) / len(widths) if mode(widths) > 1 else 0
