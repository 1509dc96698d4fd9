"""Reduces a culprit's error to histograms and a small map."""

import math

import torch
import torch.nn.functional as F

from opgap.artifacts.records import Picture
from opgap.tasks.engine.comparing.evidence import Change

_BINS = 48
_MAP_SIDE = 64


def draw(change: Change) -> Picture | None:
    shape = change.right.shape
    if shape != change.wrong.shape or not shape.numel() or change.right.is_complex():
        return None
    right, wrong = change.right.double(), change.wrong.double()
    is_same = (right == wrong) | (right.isnan() & wrong.isnan())
    errors = torch.where(is_same, 0.0, wrong - right)
    magnitudes = errors.abs().nan_to_num(nan=math.inf, posinf=math.inf)
    value_range, error_range = _range(right, wrong), _range(errors)
    plane = torch.atleast_2d(magnitudes)
    by_channel = magnitudes.movedim(1, 0).flatten(1).amax(1)[None] if len(shape) > 2 else None
    return Picture(
        shape=tuple(shape),
        value_range=value_range,
        right=_histogram(right, value_range),
        wrong=_histogram(wrong, value_range),
        error_range=error_range,
        errors=_histogram(errors, error_range),
        nonfinite=int(magnitudes.isinf().sum()),
        error_map=_pooled(plane.reshape(-1, *plane.shape[-2:]).amax(0)),
        by_channel=() if by_channel is None else _pooled(by_channel)[0],
    )


def _range(*tensors: torch.Tensor) -> tuple[float, float]:
    finite = torch.cat([tensor[tensor.isfinite()] for tensor in tensors])
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    margin = max(abs(low), 1.0) if low == high else 0.0
    return low - margin, high + margin


def _histogram(values: torch.Tensor, bounds: tuple[float, float]) -> tuple[int, ...]:
    return tuple(torch.histc(values[values.isfinite()], _BINS, *bounds).long().tolist())


def _pooled(plane: torch.Tensor) -> tuple[tuple[float | None, ...], ...]:
    size = [min(side, _MAP_SIDE) for side in plane.shape]
    rows = F.adaptive_max_pool2d(plane[None], size)[0].tolist()
    return tuple(
        tuple(float(f"{value:.3g}") if value < math.inf else None for value in row) for row in rows
    )
