"""Decodes text files as editors really save them."""

import codecs
from pathlib import Path

from opgap.configs.errors import ConfigError

# UTF-32's little-endian mark starts with UTF-16's, so it has to come first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path}: holds NUL bytes, so it is not text. Save the file as UTF-8.")
    # Windows tools may end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
