"""Calls the user's own metric, with the outputs and labels of many samples at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opgap.tasks.engine.model.errors import ModelError


class OwnFunction:
    def __init__(self, name: str, function: Callable[[Any, Any], Any]) -> None:
        self._name, self._function = name, function
        self._outputs: tuple[list[Sequence[torch.Tensor]], ...] = [], []
        self._labels: list[Any] = []

    def add(self, right: Sequence[torch.Tensor], wrong: Sequence[torch.Tensor], label: Any) -> None:
        """One item's. A model that was cast is still scored in the float model's dtypes."""
        self._outputs[0].append(right)
        self._outputs[1].append([it.to(like.dtype) for it, like in zip(wrong, right, strict=True)])
        self._labels.append(label)

    def figure(self, side: int, items: Any) -> float:
        """Without labels, it gets the float model's outputs in their place."""
        outputs, labels = self._joined(side, items), [self._labels[at] for at in items]
        given = self._joined(0, items) if labels[0] is None else _stacked(labels)
        try:
            return float(self._function(outputs, given))
        except Exception as error:
            # It has worked on the float model's outputs, so the device's are at fault.
            if side:
                return math.nan
            shapes = [
                str([*it.shape]) if torch.is_tensor(it) else "a sequence" for it in (outputs, given)
            ]
            raise ModelError(
                f"The metric {self._name} raised {type(error).__name__}: {error}\nIt has to return"
                f" one number for the outputs of all samples ({shapes[0]}) and their labels"
                f" ({shapes[1]})."
            ) from error

    def _joined(self, side: int, items: Any) -> Any:
        each = [*map(_stacked, zip(*(self._outputs[side][at] for at in items), strict=True))]
        return each[0] if len(each) == 1 else tuple(each)


def _stacked(values: Sequence[Any]) -> Any:
    """A list, where they are text or differ in shape."""
    shapes = {getattr(it, "shape", None) for it in values}
    return [*values] if len(shapes) > 1 or None in shapes else torch.stack([*values])
