"""Content keys: what an entry of the store is called."""

import functools
import hashlib
import json
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_KEY_LENGTH = 24
_COARSEST_FILE_TIME_SECONDS = 2
_REMEMBERED_FILES = 4096


def content_key(*parts: object) -> str:
    """A key for values that JSON can hold."""
    return digest([json.dumps(parts, sort_keys=True).encode()])


def digest(chunks: Iterable[bytes | memoryview]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        # Without the length, moving a byte from one chunk to the next would go unseen.
        hasher.update(len(chunk).to_bytes(8, "little"))
        hasher.update(chunk)
    return hasher.hexdigest()[:_KEY_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return stream_digest(file)


def remembered_digest(path: Path) -> str:
    """A file that has not been touched since is not read again."""
    status = path.stat()
    if time.time() - status.st_ctime < _COARSEST_FILE_TIME_SECONDS:
        return file_digest(path)
    with _turn_to_read(path):
        return _digest_as_of(path, status.st_ino, status.st_ctime_ns)


@functools.lru_cache(_REMEMBERED_FILES)
def _turn_to_read(path: Path) -> threading.Lock:
    return threading.Lock()


@functools.lru_cache(_REMEMBERED_FILES)
def _digest_as_of(path: Path, *version: int) -> str:
    return file_digest(path)


def stream_digest(file: Any) -> str:
    hasher = hashlib.sha256()
    while block := file.read(1 << 20):
        hasher.update(block)
    return hasher.hexdigest()[:_KEY_LENGTH]
