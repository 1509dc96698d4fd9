"""Lists what the paths of a sweep hold: sentences, pictures, recordings and rows."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opgap.configs.metrics import Columns
from opgap.configs.models import TABLE_SUFFIXES, TEXT_SUFFIXES
from opgap.configs.text import read_text
from opgap.tasks.engine.inputs.columns import NumericInputs, items_in_table
from opgap.tasks.engine.inputs.folders import search
from opgap.tasks.engine.inputs.raw import is_input_list, items_in_list
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Item


def list_items(
    paths: Sequence[Path],
    columns: Columns,
    warnings: list[str],
    has_labels: bool = False,
    numbers: NumericInputs | None = None,
) -> Iterator[Item]:
    """A file of tensors is one item here. In a folder for each class, that is the label."""
    for path in paths:
        for file in search(path, warnings) if path.is_dir() else [path]:
            inside = file.relative_to(path).parts or (file.name,)
            label = inside[0] if has_labels and len(inside) > 1 else None
            own: Any = {"is_in_class_folder": label is not None}
            if file.suffix.lower() in TABLE_SUFFIXES:
                yield from items_in_table(file, columns, has_labels, numbers, warnings)
            elif is_input_list(file):
                yield from items_in_list(file)
            elif file.suffix.lower() in TEXT_SUFFIXES:
                yield from (Item(it, label, (it,), file, **own) for it in _lines(file))
            else:
                yield Item("/".join(inside), label, file=file, **own)


def _lines(file: Path) -> list[str]:
    text = unicodedata.normalize("NFC", read_text(file))
    # Files that were joined keep their byte-order marks.
    lines = [*filter(None, (line.lstrip("\ufeff").strip() for line in text.split("\n")))]
    if not lines:
        raise InputError(f"{file} is empty. Write one sentence per line.")
    return lines
