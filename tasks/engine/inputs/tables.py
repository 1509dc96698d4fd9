"""The rows of a CSV, TSV, JSON Lines or Parquet file."""

import csv
import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from statistics import mode
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from opgap.configs.text import read_text
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import as_number

Rows = dict[str, dict[str, Any]]
"""By where each one is, as in 'dev.tsv, line 3'."""
_DELIMITERS = "\t,;|"
_DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d+(?:[eE][-+]?\d+)?)$")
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
            raise InputError(f"{file}, line {number} is not a JSON object. Write one on each line.")
        if row:
            yield f"line {number}", row


def _delimited(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    text = read_text(file)
    delimiter = _delimiter(text, "\t" if file.suffix.lower() == ".tsv" else ",")
    if not (rows := _cells(file, text, delimiter)):
        return
    usual = mode(map(_filled, rows.values()))
    # What stands above the header, such as a title, has fewer cells.
    first = next(line for line, row in rows.items() if _filled(row) >= min(usual, 2))
    has_header = _is_header(rows[first], [row for line, row in rows.items() if line > first])
    names = [(has_header and _tidy(it)) or f"column {at}" for at, it in enumerate(rows[first], 1)]
    if len({*names}) < len(names):
        raise InputError(f"{file}, line {first} names a column twice. Is the header missing?")
    for line, row in rows.items():
        if line >= first + has_header and row != rows[first] * has_header:
            if any(map(_tidy, row[len(names) :])):
                raise InputError(
                    f"{file}, line {line} has {len(row)} cells, and the header {len(names)}."
                    f" Put a text with {delimiter!r} in it between double quotes."
                )
            cells = [_DECIMAL_COMMA.sub(r"\1.\2", it) for it in row] if delimiter == ";" else row
            yield f"line {line}", dict(zip(names, cells, strict=False))


def _delimiter(text: str, usual: str) -> str:
    """Sentences are full of commas, so it is the one that gives most rows the same width."""
    start = "".join(text.splitlines(keepends=True)[:_LINES_LOOKED_AT])
    best = max(_DELIMITERS, key=lambda it: _evenness(start, it))
    return best if _evenness(start, best) > (0.9 if usual == "\t" else 0) else usual


def _cells(file: Path, text: str, delimiter: str) -> dict[int, list[str]]:
    try:
        rows = _split(text, delimiter, strict=True)
        cells = (cell for row in rows.values() for cell in row)
        # Or else a quote that opens one sentence has swallowed the rows up to the next quote.
        if delimiter != "\t" or not any("\t" in cell and "\n" in cell for cell in cells):
            return rows
    except csv.Error as error:
        if delimiter != "\t":
            raise InputError(f"{file} has a stray quote: {error}. Save it as CSV again.") from None
    # As in GLUE's files, where a quote is a character like any other.
    return _split(text, delimiter, quoting=csv.QUOTE_NONE)


def _is_header(row: list[str], later: list[list[str]]) -> bool:
    """Data has numbers, or a label that comes again. pandas numbers columns that have no name."""
    numbers = [cell for cell in row if as_number(cell) is not None]
    if not _tidy(row[0]) or (len(numbers) > 2 and numbers == [*map(str, range(len(numbers)))]):
        return True
    pairs = (pair for other in later if other != row for pair in zip(row, other, strict=False))
    return not numbers and not any(ours and ours == theirs for ours, theirs in pairs)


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
