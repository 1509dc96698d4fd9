"""Reads a text file: UTF-8, UTF-16 or UTF-32, with any line ends."""

import io
import json
from pathlib import Path

from opgap.configs.errors import ConfigError


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """The file's text, with Unix line ends."""
    try:
        # Not by its size, which a pipe or a device does not have.
        with path.open("rb") as file:
            raw = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    if most_bytes is not None and len(raw) > most_bytes:
        raise ConfigError(f"{path}: such a file may have {most_bytes:,} bytes. Split it.")
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path}: holds NUL bytes, so it is not text. Save the file as UTF-8.")
    # Windows tools may end a file with Ctrl-Z.
    return text.removesuffix("\x1a")
