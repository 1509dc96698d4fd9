"""Lists the files of samples, and fills batches from them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from opgap.configs.sweep import AUDIO_SUFFIXES, INPUT_SUFFIXES, TEXT_SUFFIXES
from opgap.tasks.engine.errors import InputError

ItemT = TypeVar("ItemT")


def list_files(paths: Sequence[Path]) -> list[Path]:
    return [file for path in paths for file in (_search(path) if path.is_dir() else [path])]


def batches(items: Iterable[ItemT], size: int) -> Iterator[list[ItemT]]:
    """Batches of exactly `size`. The last repeats its own items if it is short."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield list(itertools.islice(itertools.cycle(batch), size))


def _search(folder: Path) -> list[Path]:
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in INPUT_SUFFIXES
        and file.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    ]
    # Beside other samples, text is labels or a licence, and sound is what they were made from.
    for suffixes in (TEXT_SUFFIXES, AUDIO_SUFFIXES):
        files = [file for file in files if file.suffix.lower() not in suffixes] or files
    if not files:
        raise InputError(f"{folder} holds no samples. opgap reads {', '.join(INPUT_SUFFIXES)}.")
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> list[int | str]:
    parts = re.split(r"([0-9]+)", str(file))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
