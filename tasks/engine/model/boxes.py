"""A picture's boxes, from the forms that detectors and their data sets give them in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_COLUMNS = 6


@dataclass(frozen=True)
class Boxes:
    rows: torch.Tensor
    """x1, y1, x2, y2, then a found box's score or whether a true one is a crowd, then its class."""


def found_boxes(value: Any) -> Boxes:
    """Of a batch of one. Raises ValueError for anything else."""
    value = _as_array(value)
    if isinstance(value, tuple | list) and len(value) == 1:
        return found_boxes(value[0])
    if isinstance(value, Mapping) and value.keys() >= {"boxes", "scores"}:
        return _joined(value["boxes"], value["scores"], _classes_in(value))
    if isinstance(value, tuple | list) and len(value) in (2, 3):
        corners = np.shape(value[0]) if isinstance(value[0], list) else _shape(value[0])
        if corners[-1:] == (4,) or corners == (0,):
            return _joined(*value)
    if value is None or (isinstance(value, tuple | list) and not value):
        return Boxes(torch.empty(0, _COLUMNS))
    rows = _matrix(value, least=_COLUMNS - 1)
    return _joined(rows[:, :4], rows[:, 4], rows[:, 5] if rows.shape[1] > 5 else None)


def true_boxes(label: Any) -> list[Boxes]:
    """Of each picture of a batch, or of one. Raises ValueError for anything else."""
    label = _as_array(label)
    if isinstance(label, Mapping) and "boxes" in label:
        each = [label["boxes"], label.get("iscrowd"), _classes_in(label)]
        if len(_shape(each[0])) < 3:
            return [_joined(*each)]
        return [
            _joined(*(it if it is None else it[at] for it in each))
            for at in range(len(label["boxes"]))
        ]
    if not isinstance(label, tuple | list):
        matrices = label if len(_shape(label)) == 3 else [label]
        return [_joined(it[:, :4], None, it[:, -1]) for it in (_matrix(it, 5) for it in matrices)]
    if not all(isinstance(it, Mapping) and "bbox" in it for it in label):
        return [boxes for it in label for boxes in true_boxes(it)]
    corners = torch.tensor([[*map(float, it["bbox"])] for it in label]).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    crowds, classes = (
        [float(it.get(key, 0)) for it in label] for key in ("iscrowd", "category_id")
    )
    return [_joined(corners, crowds, classes)]


def _classes_in(boxes: Mapping[str, Any]) -> Any:
    return next((it for key, it in boxes.items() if re.search("label|cla?ss?|categor", key)), None)


def _as_array(value: Any) -> Any:
    """Only of rows of plain numbers, all of one length."""
    rows = value if isinstance(value, tuple | list) else ()
    is_plain = all(isinstance(row, tuple | list) and all(map(np.isscalar, row)) for row in rows)
    lengths = {*map(len, rows)} if is_plain else set()
    return np.array(value, float) if len(lengths) == 1 and 0 not in lengths else value


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _matrix(value: Any, least: int) -> torch.Tensor:
    shape = _shape(value)
    if shape == (0,):
        return torch.empty(0, least)
    if shape[:-2] not in ((), (1,)) or len(shape) < 2 or not least <= shape[-1] <= _COLUMNS:
        raise ValueError(f"shape {list(shape)}" if shape else type(value).__name__)
    return torch.as_tensor(value).flatten(0, -2)


def _joined(corners: Any, figures: Any, classes: Any = None) -> Boxes:
    corners = torch.as_tensor(corners).detach().double().reshape(-1, 4)
    others = [
        torch.zeros(len(corners)) if it is None else torch.as_tensor(it).detach().flatten()
        for it in (figures, classes)
    ]
    if any(len(it) != len(corners) for it in others):
        raise ValueError(f"{len(corners)} boxes with another number of scores or classes")
    return Boxes(torch.column_stack([corners, *(it.double() for it in others)]))
