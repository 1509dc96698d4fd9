"""Lets a long job say how far it has come. Whoever waits for it reads the file now and then."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from opgap.artifacts.files import PROGRESS_VARIABLE

ItemT = TypeVar("ItemT")


def note(text: str) -> None:
    if file := os.environ.get(PROGRESS_VARIABLE):
        Path(file).write_text(text)


def counted(items: Sequence[ItemT], what: str) -> Iterator[ItemT]:
    # A single one is a part of some longer count.
    if len(items) == 1:
        yield from items
        return
    for number, item in enumerate(items, 1):
        note(f"{what} {number:,} of {len(items):,}")
        yield item
    note("")
