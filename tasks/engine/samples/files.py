"""Lists what the paths of a sweep hold: sentences, pictures, recordings and rows."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from opgap.configs.metrics import Columns
from opgap.configs.sweep import AUDIO_SUFFIXES, INPUT_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES
from opgap.configs.text import read_text
from opgap.tasks.engine.errors import InputError
from opgap.tasks.engine.items import Item
from opgap.tasks.engine.samples.columns import items_in_table


def list_items(paths: Sequence[Path], columns: Columns, has_labels: bool = False) -> Iterator[Item]:
    """A file of tensors is one item here. In a folder for each class, that is the label."""
    for path in paths:
        for file in _search(path) if path.is_dir() else [path]:
            inside = file.relative_to(path).parts or (file.name,)
            label = inside[0] if has_labels and len(inside) > 1 else None
            if file.suffix.lower() in TABLE_SUFFIXES:
                yield from items_in_table(file, columns, has_labels)
            elif file.suffix.lower() in TEXT_SUFFIXES:
                yield from (Item(it, label, (it,), file) for it in _lines(file))
            else:
                yield Item("/".join(inside), label, file=file)


def _lines(file: Path) -> list[str]:
    text = unicodedata.normalize("NFC", read_text(file))
    # Files that were joined keep their byte-order marks.
    lines = [*filter(None, (line.lstrip("\ufeff").strip() for line in text.split("\n")))]
    if not lines:
        raise InputError(f"{file} is empty. Write one sentence per line.")
    return lines


def _search(folder: Path) -> list[Path]:
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in INPUT_SUFFIXES
        and file.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    ]
    # Beside other samples, tables and text are notes, and sound is what they were made from.
    for suffixes in (TABLE_SUFFIXES, TEXT_SUFFIXES, AUDIO_SUFFIXES):
        files = [file for file in files if file.suffix.lower() not in suffixes] or files
    if not files:
        raise InputError(f"{folder} holds no samples. opgap reads {', '.join(INPUT_SUFFIXES)}.")
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> list[int | str]:
    parts = re.split(r"([0-9]+)", str(file))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
