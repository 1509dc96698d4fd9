"""Finds the value with which a group leaves the range of fp16."""

import contextlib
from typing import Any

import torch

from opgap.tasks.compat.pytorch import TorchDispatchMode, get_decompositions, pytree
from opgap.tasks.engine.compare.evidence import CallTensors
from opgap.tasks.engine.compare.groups import Group

HALF_MAX = torch.finfo(torch.float16).max
_aten = torch.ops.aten
# Kernels that hold large values inside, such as a variance, between small inputs and outputs.
_OPENED = (
    _aten.native_layer_norm,
    _aten.native_group_norm,
    _aten.linalg_vector_norm,
    _aten._scaled_dot_product_flash_attention_for_cpu,
    _aten.var,
    _aten.std,
)


def find_overflow(tensors: CallTensors, group: Group, counts_operands: bool) -> float | None:
    """The largest finite value beyond the range that the group computes in float32.

    With `counts_operands`, one that it reads will do too. An attention mask is such an operand, and
    is mostly harmless.
    """
    watcher = _Watcher()
    with contextlib.suppress(RuntimeError, IndexError, ValueError), watcher:
        tensors.in_float(group)
    return watcher.made or (watcher.read if counts_operands else None)


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: float | None = None
        self.read: float | None = None
        self._opened = get_decompositions(_OPENED)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            inner = self._opened.get(func, func.decompose)(*args, **(kwargs or {}))
        if inner is not NotImplemented:
            return inner
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in str(func):
            read, made = _peak((args, kwargs)), _peak(result)
            self.read = max(filter(None, (self.read, read)), key=abs, default=None)
            if read is None:
                self.made = max(filter(None, (self.made, made)), key=abs, default=None)
        return result


def _peak(values: Any) -> float | None:
    peaks = [0.0]
    for value in pytree.tree_leaves(values):
        if isinstance(value, float):
            value = torch.tensor(value, dtype=torch.float64)
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel():
            peaks += map(float, torch.aminmax(value.nan_to_num(0.0, 0.0, 0.0)))
    peak = max(peaks, key=abs)
    return peak if abs(peak) > HALF_MAX else None
