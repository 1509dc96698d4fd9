"""Reduces a culprit's error, or any operator's tensor, to histograms and a small map."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from opgap.artifacts.records import Picture, Sketch
from opgap.tasks.engine.compare.evidence import CallTensors, Deviation
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.graphs.operators import is_static_quantize
from opgap.tasks.graphs.tensors import same_values

_BINS = 48
_MAP_SIDE = 64
_SKETCH_BINS = 32


def draw(change: Deviation) -> Picture | None:
    if not _is_drawable(change):
        return None
    shape, right, wrong = change.right.shape, change.right.double(), change.wrong.double()
    errors = torch.where(same_values(right, wrong), 0.0, wrong - right)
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


def sketch(tensors: CallTensors, group: Group) -> Sketch | None:
    change = tensors.accumulated(group)
    if change is None or not _is_drawable(change):
        return None
    right, wrong, tap = change.right.float(), change.wrong.float(), group.tap
    errors, nonfinite = (wrong - right).abs_(), 0
    if not errors.sum().isfinite():
        nonfinite = int((~same_values(right, wrong) & ~errors.isfinite()).sum())
        errors = errors.nan_to_num(0, 0)
        right, wrong = right[right.isfinite()], wrong[wrong.isfinite()]
    errors = torch.atleast_1d(errors)
    axis = 1 if errors.dim() > 3 else errors.dim() - 1
    others = [it for it in range(errors.dim()) if it != axis]
    channels = (errors.amax(others) if others else errors)[None]
    ends = [float(it) for side in (right, wrong) if side.numel() for it in torch.aminmax(side)]
    value_range, bounds, clipped = _range(torch.tensor(ends)), None, 0
    if (
        tap.scale
        and math.isfinite(tap.scale)
        and group.factors is None
        and is_static_quantize(group.node)
    ):
        limits = list[Any](group.node.args[3:5])
        low, high = ((it - (tap.zero_point or 0)) * tap.scale for it in limits)
        clipped = int(((right < low - tap.scale / 2) | (right > high + tap.scale / 2)).sum())
        bounds = low, high
    reference, device = (_counts(it, value_range) for it in (right, wrong))
    return Sketch(
        debug_handle=tap.debug_handle,
        output_index=tap.output_index,
        sample=tensors.number,
        call=tensors.call,
        shape=tuple(change.right.shape),
        value_range=value_range,
        reference=reference,
        device=device,
        by_channel=tuple(it or 0.0 for it in _pooled(channels, _SKETCH_BINS)[0]),
        nonfinite=nonfinite,
        bounds=bounds,
        clipped=clipped,
    )


def _is_drawable(change: Deviation) -> bool:
    right = change.right
    return right.shape == change.wrong.shape and right.numel() > 0 and not right.is_complex()


def _counts(values: torch.Tensor, bounds: tuple[float, float]) -> tuple[int, ...]:
    """Scaled first, since the width of a masked tensor's range overflows float32."""
    most = max(map(abs, bounds))
    scaled = (values.flatten() / most).clamp_(*(it / most for it in bounds))
    return tuple(torch.histc(scaled, _SKETCH_BINS, *(it / most for it in bounds)).long().tolist())


def _range(*tensors: torch.Tensor) -> tuple[float, float]:
    finite = torch.cat([tensor[tensor.isfinite()] for tensor in tensors])
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    margin = max(abs(low), 1.0) if low == high else 0.0
    return low - margin, high + margin


def _histogram(values: torch.Tensor, bounds: tuple[float, float]) -> tuple[int, ...]:
    return tuple(torch.histc(values[values.isfinite()], _BINS, *bounds).long().tolist())


def _pooled(plane: torch.Tensor, most: int = _MAP_SIDE) -> tuple[tuple[float | None, ...], ...]:
    size = [min(side, most) for side in plane.shape]
    rows = F.adaptive_max_pool2d(plane[None], size)[0].tolist()
    return tuple(
        tuple(float(f"{value:.3g}") if value < math.inf else None for value in row) for row in rows
    )
