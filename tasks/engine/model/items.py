"""One sentence, picture or row of the user's data, and a call's worth of them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

RowT = TypeVar("RowT")


@dataclass(frozen=True, eq=False)
class Item:
    name: str
    """What the report calls it."""
    label: Any = None
    """As it is written: a name, a number, a transcript or a tensor."""
    texts: tuple[str, ...] = ()
    file: Path = Path()
    """Its picture, recording or tensors, or the file that its text or values are in."""
    values: Mapping[str, Any] | None = None
    where: str = ""
    """For an error, if the name does not say."""
    parts: Mapping[str | int, Path] = field(default_factory=dict)
    """Of a line in an input list, each argument's file, by its name or its position."""
    is_in_class_folder: bool = False
    """Its label is that folder's name."""


class Batch(NamedTuple):
    tensors: Sequence[torch.Tensor]
    items: Sequence[Item]
    """One for each row. The rows after them only fill the batch."""


def batches(items: Iterable[RowT], size: int) -> Iterator[tuple[list[RowT], list[RowT]]]:
    """Exactly `size` items, and those among them that are no repeats."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield list(itertools.islice(itertools.cycle(batch), size)), batch


def as_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
