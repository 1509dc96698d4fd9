"""Finds the channels of an output that vary in float, and have collapsed on the device."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch

from opgap.artifacts.report.wording import listed
from opgap.tasks.engine.compare.parts import Output, PartGaps, Place
from opgap.tasks.graphs.gaps import Gap, decibels

_MANY_LEVELS, _FEWEST_VALUES = 3, 4
_FLOAT_NOISE = 1e-6
_LEAST_SCORE = 0.1
_OTHER_SCALE, _SCALE_GAP, _LEAST_SHARE = 30.0, 4.0, 1 / 16


class Channels:
    """Is shown every call. Any axis but the batch may hold the channels."""

    def __init__(self, unflattened: Mapping[Output, Sequence[int]] = {}) -> None:
        self._unflattened = unflattened
        self._axes: dict[tuple[Output, int, int], _Axis] = {}

    def add(self, output: Output, place: Place, right: torch.Tensor, wrong: torch.Tensor) -> None:
        if not (right.is_floating_point() and right.dim() and right.numel()):
            return
        shape = _viewed(right.shape, self._unflattened.get(output))
        for axis in range(min(1, len(shape) - 1), len(shape)):
            if (length := shape[axis]) > 1:
                seen = self._axes.get(key := (output, axis, length)) or _Axis(length)
                self._axes[key] = seen
                if seen.has_flat_ones:
                    rows = (it.reshape(shape).movedim(axis, 0) for it in (right, wrong))
                    seen.add(place, *(it.reshape(length, -1) for it in rows))

    def collapsed(self, limit_db: float) -> Iterator[PartGaps]:
        for (output, axis, _), seen in self._axes.items():
            if seen.has_flat_ones and (lost := seen.lost(limit_db)).any():
                yield seen.describe(output, axis, lost, self._unflattened.get(output))


class _Levels:
    """Each channel's least and greatest value, and whether it has any between them."""

    def __init__(self, length: int) -> None:
        self.low, self.high = torch.full((length,), math.inf), torch.full((length,), -math.inf)
        self._has_more = torch.zeros(length, dtype=torch.bool)

    def add(self, rows: torch.Tensor) -> None:
        low, high = torch.minimum(self.low, rows.amin(1)), torch.maximum(self.high, rows.amax(1))
        for values in (rows, self.low[:, None], self.high[:, None]):
            self._has_more |= ((values > low[:, None]) & (values < high[:, None])).any(1)
        self.low, self.high = low, high

    @property
    def count(self) -> torch.Tensor:
        """One, two, or three for more."""
        return 1 + (self.low != self.high).int() + self._has_more


class _Axis:
    def __init__(self, length: int) -> None:
        self._float, self._device = _Levels(length), _Levels(length)
        self._signal, self._noise, self._zeros, self._error = torch.zeros(4, length).double()
        self._worst_at, self._places = torch.zeros(length, dtype=torch.long), list[Place]()
        self._values, self.has_flat_ones = 0, True

    def add(self, place: Place, right: torch.Tensor, wrong: torch.Tensor) -> None:
        wrong = wrong.float().nan_to_num(0, 0, 0)
        self._device.add(wrong)
        # As it mostly is after the first few values, which spares all further work.
        self.has_flat_ones = bool((self._device.count < _MANY_LEVELS).any())
        if self.has_flat_ones:
            right = right.float().nan_to_num(0, 0, 0)
            self._float.add(right)
            errors = (wrong - right).abs_()
            self._signal += torch.linalg.vector_norm(right, dim=1, dtype=torch.float64) ** 2
            self._noise += torch.linalg.vector_norm(errors, dim=1, dtype=torch.float64) ** 2
            self._zeros += (right == 0).sum(1)
            self._worst_at[errors.amax(1) > self._error] = len(self._places)
            self._error = torch.maximum(self._error, errors.amax(1))
            self._places.append(place)
            self._values += right.shape[1]

    def lost(self, limit_db: float) -> torch.Tensor:
        """Rounding also flattens a channel that is merely quiet, which does no harm."""
        low, high, length = self._float.low, self._float.high, len(self._signal)
        spread, largest = high - low, float(torch.maximum(-low, high).max())
        # Among many channels, a few values fall on one step by chance.
        has_enough = self._values >= max(_FEWEST_VALUES, math.log2(length))
        is_flat = (
            (self._device.count < self._float.count)
            & (self._noise > self._signal * 10 ** (-limit_db / 10))
            & (spread > _FLOAT_NOISE * largest)
            & has_enough
        )
        is_faulty = self._error > 2 * self._error.masked_fill(is_flat, 0).max()
        # A ReLU that seldom fires, or the probability of a class that these samples lack.
        is_dense, is_score = 2 * self._zeros < self._values, (low >= 0) & (high <= 1)
        is_unlikely = is_score & (high < _LEAST_SCORE) & (is_score & ~is_flat).any()
        is_small = is_flat & is_dense & ~is_unlikely & (spread * _OTHER_SCALE < spread.max())
        # Scales that differ leave a gap between them, and the quiet end of a window does not.
        wider = spread[spread >= spread[is_small].median()].sort().values
        is_small &= (wider[1:] > _SCALE_GAP * wider[:-1]).any()
        is_lost = (
            (is_faulty & ~is_flat.all())
            | (is_dense & is_score & (spread >= _LEAST_SCORE))
            | (is_small & (is_small.sum() >= _LEAST_SHARE * length))
        )
        return torch.logical_and(is_lost, is_flat)

    def describe(
        self, output: Output, axis: int, lost: torch.Tensor, unflattened: Sequence[int] | None
    ) -> PartGaps:
        where = f"axis {axis}" + (f" of its earlier shape {[*unflattened]}" if unflattened else "")
        numbers: list[int] = lost.nonzero().flatten().tolist()
        first = int(self._error.masked_fill(~lost, -1).argmax())
        low, high = float(self._device.low[first]), float(self._device.high[first])
        left = f"always {low:.3g}" if low == high else f"only {low:.3g} or {high:.3g}"
        name = f"channel{'s' * (len(numbers) > 1)} {listed([*map(str, numbers)], ', ')}"
        collapse = (
            f"channel {first} of {where} varies from {float(self._float.low[first]):.3g} to"
            f" {float(self._float.high[first]):.3g} in float, and is {left} on the device"
        ) + f". {len(numbers) - 1} more have collapsed too" * (len(numbers) > 1)
        level = decibels(float(self._signal[lost].sum()), float(self._noise[lost].sum()))
        gaps = {self._places[int(self._worst_at[first])]: Gap(level)}
        region = partial(_region, axis, lost, unflattened)
        return PartGaps(output, f"{name} of {where}", region, gaps, collapse=collapse)


def _viewed(shape: torch.Size, unflattened: Sequence[int] | None) -> Sequence[int]:
    return unflattened if unflattened and math.prod(unflattened) == shape.numel() else shape


def _region(
    axis: int,
    lost: torch.Tensor,
    unflattened: Sequence[int] | None,
    place: Place,
    shape: torch.Size,
) -> torch.Tensor | None:
    view = _viewed(shape, unflattened)
    if len(view) <= axis or view[axis] != len(lost):
        return None
    return lost.reshape(-1, *[1] * (len(view) - axis - 1)).expand(view).reshape(shape)
