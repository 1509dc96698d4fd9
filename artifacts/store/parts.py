"""Takes a large file apart, so that what it has in common with others is stored once."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

_COMPRESSED, _REST = "part.zst", "rest"
_READ_BYTES = 8 << 20
# Programs put their tensors at multiples of this, so equal weights give equal cuts.
_ALIGNMENT = 16
_MIXER = 0x9E3779B97F4A7C15
_CUT_BITS = 9
"""One aligned place in 512 is a cut, so a chunk has about 8 KB."""


class Part(NamedTuple):
    blob: str
    """A file of the store, by its relative path."""
    offset: int
    size: int


Keep = Callable[[Path], str]
"""Stores a file as a blob, and returns where."""
_Span = tuple[int, int, Part | None]
"""An offset and a size in the file, and where the store has those bytes if it does."""


def compress(file: Path, keep: Keep) -> list[Part]:
    size = file.stat().st_size
    with file.open("rb") as source, tempfile.TemporaryDirectory(dir=file.parent) as folder:
        with _arrow().output_stream(Path(folder, _COMPRESSED), "zstd") as packed:
            packed.writelines(_read(source, size))
        return [Part(keep(Path(folder, _COMPRESSED)), 0, size)]


def split_like(file: Path, other: IO[bytes], other_blob: str, keep: Keep) -> list[Part]:
    """What the other file has too is left to it."""
    known = {key: Part(other_blob, start, size) for start, size, key in _chunks(other)}
    with file.open("rb") as source:
        spans = ((start, size, known.get(key)) for start, size, key in _chunks(source))
        return _gather(file, spans, keep)


def read_part(blob: IO[bytes], part: Part) -> Iterator[bytes]:
    if part.blob.endswith(_COMPRESSED):
        return _read(_arrow().input_stream(blob, "zstd"), part.size)
    return _read_range(blob, part.offset, part.size)


def _read_range(source: IO[bytes], offset: int, size: int) -> Iterator[bytes]:
    source.seek(offset)
    return _read(source, size)


def _read(source: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (block := source.read(min(size, _READ_BYTES))):
        size -= len(block)
        yield block


def _arrow() -> Any:
    # Only now, since Arrow is slow to import.
    import pyarrow

    return pyarrow


def _gather(file: Path, spans: Iterable[_Span], keep: Keep) -> list[Part]:
    """What the store lacks goes into one more blob."""
    parts: list[Part] = []
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        with file.open("rb") as source, Path(folder, _REST).open("wb") as rest:
            for start, size, found in spans:
                part = found or Part("", rest.tell(), size)
                if not found:
                    rest.writelines(_read_range(source, start, size))
                last = parts[-1] if parts else None
                if last and (last.blob, last.offset + last.size) == part[:2]:
                    part = parts.pop()._replace(size=last.size + size)
                parts.append(part)
        blob = keep(Path(folder, _REST))
    return [part._replace(blob=part.blob or blob) for part in parts]


def _chunks(source: IO[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """Each one's offset, size and digest. The bytes alone say where one ends, wherever they lie."""
    # Only now, since commands that merely read the store do without NumPy.
    import numpy as np

    offset = 0
    while block := source.read(_READ_BYTES):
        words = np.frombuffer(block, "<u8", len(block) // 8)[:: _ALIGNMENT // 8]
        is_cut = words * np.uint64(_MIXER) >> np.uint64(64 - _CUT_BITS) == 1
        # A run of one value, such as a mask, would be cut at every place.
        is_cut[1:] &= words[1:] != words[:-1]
        cuts = sorted({0, *(np.flatnonzero(is_cut) * _ALIGNMENT).tolist(), len(block)})
        for start, end in pairwise(cuts):
            yield offset + start, end - start, hashlib.sha256(block[start:end]).digest()
        offset += len(block)
