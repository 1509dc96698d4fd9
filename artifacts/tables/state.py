"""State in Parquet: of a large buffer such as a cache, only the rows that a call changed."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from opgap.artifacts.tables.tensors import TensorRow

_MOST_CHANGED_SHARE = 0.75


def only_changes(row: TensorRow, before: TensorRow | None) -> TensorRow:
    """Both are whole. Without one before it, a buffer starts as zeros."""
    if not (row.shape and row.data):
        return row
    now = _elements(row.data, row.shape)
    differs = now != _elements_before(row, before)
    axes = range(now.ndim)
    changed = [
        np.flatnonzero(differs.any(tuple(other for other in axes if other != axis)))
        for axis in axes
    ]
    axis = min(axes, key=lambda axis: len(changed[axis]) / row.shape[axis])
    if len(changed[axis]) > _MOST_CHANGED_SHARE * row.shape[axis]:
        return row
    data = now.take(changed[axis], axis).tobytes()
    return replace(row, changed_axis=axis, changed_rows=tuple(changed[axis].tolist()), data=data)


def whole(row: TensorRow, before: TensorRow | None) -> TensorRow:
    """Undoes `only_changes`."""
    if row.changed_axis is None:
        return row
    values = _elements_before(row, before).copy()
    if row.changed_rows:
        place: Any = (*[slice(None)] * row.changed_axis, [*row.changed_rows])
        values[place] = _elements(row.data, stored_shape(row))
    return replace(row, changed_axis=None, changed_rows=None, data=values.tobytes())


def stored_shape(row: TensorRow) -> tuple[int, ...]:
    count = len(row.changed_rows or ())
    return tuple(count if axis == row.changed_axis else it for axis, it in enumerate(row.shape))


def _elements_before(row: TensorRow, before: TensorRow | None) -> npt.NDArray[Any]:
    if before and (before.shape, before.dtype) == (row.shape, row.dtype):
        return _elements(before.data, row.shape)
    width = 2 if row.dtype == "bfloat16" else np.dtype(row.dtype).itemsize
    return _elements(bytes(math.prod(row.shape) * width), row.shape)


def _elements(data: bytes, shape: tuple[int, ...]) -> npt.NDArray[Any]:
    """As bit patterns, so that a NaN equals itself."""
    width = len(data) // math.prod(shape)
    return np.frombuffer(data, f"{'u' if width <= 8 else 'V'}{width}").reshape(shape)
