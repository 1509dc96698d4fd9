"""Content keys: what an entry of the store is called."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_KEY_LENGTH = 24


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


def stream_digest(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:_KEY_LENGTH]
