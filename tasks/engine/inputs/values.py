"""Samples from a table of numbers: a column for each argument, or one for each feature."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from opgap.tasks.engine.inputs.columns import NumericInputs
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Batch, Item, batches
from opgap.tasks.engine.model.signature import Signature, Slot


def numbers_taken_by(signature: Signature) -> NumericInputs:
    slots = signature.slots
    if len(slots) == 1:
        return NumericInputs((), math.prod(slots[0].example.shape[slots[0].example.dim() > 1 :]))
    return NumericInputs([slot.name for slot in slots], None)


def read_values(items: Sequence[Item], signature: Signature) -> Iterator[Batch]:
    slots, first = signature.slots, items[0].values or {}
    columns = [*first]
    by_slot = {slot.name: [slot.name] for slot in slots if slot.name in columns}
    # A feature may be called as the argument is, as x is among x, y and z.
    is_feature = len(slots) == 1 and len(columns) == numbers_taken_by(signature).features
    if len(by_slot) < len(slots) or (is_feature and all(map(_is_scalar, first.values()))):
        if len(slots) > 1:
            raise InputError(
                f"{items[0].file.name} needs a column for each of the model's arguments:"
                f" {', '.join(slot.name for slot in slots)}. It has: {', '.join(columns)}."
            )
        by_slot = {slots[0].name: columns}
    for full, own in batches(items, len(slots[0].example) if slots[0].example.dim() > 1 else 1):
        given = {it.name: _stacked(full, by_slot[it.name], it) for it in slots}
        yield Batch(signature.complete(given, own[0].name), own)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | tuple)


def _stacked(items: Sequence[Item], columns: Sequence[str], slot: Slot) -> torch.Tensor:
    has_batch = slot.example.dim() > 1
    shape = slot.example.shape[has_batch:]
    rows: list[np.ndarray[Any, Any]] = []
    for item in items:
        parts = [_array(item, name) for name in columns]
        row = parts[0] if len(parts) == 1 else np.concatenate([it.ravel() for it in parts])
        is_uneven = rows and row.shape != rows[0].shape
        if row.size != math.prod(shape) and (len(parts) > 1 or is_uneven):
            raise InputError(
                f"{item.name} has {row.size} values in {', '.join(columns[:8])}, and '{slot.name}'"
                f" takes {math.prod(shape)}. Remove the other columns, or name the 'label' in"
                " 'columns'."
            )
        rows.append(row.reshape(shape) if row.size == math.prod(shape) else row)
    return torch.from_numpy(np.stack(rows) if has_batch else rows[0])


def _array(item: Item, column: str) -> np.ndarray[Any, Any]:
    value = (item.values or {})[column]
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"{item.name}: '{column}' is {str(value)[:40]!r}. Write a plain number such as 1234.5."
        ) from None
