"""How far one tensor is from another. Sums are in float64, and the reference is the signal."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from opgap.tasks.graphs.tensors import as_tensor, same_values

EXACT_DB = 200.0
# Small enough that the float64 copies stay in the processor's cache.
_CHUNK_ELEMENTS = 1 << 16
# Swin's is the mildest mask in common use, at -100.
_MILDEST_MASK, _MASK_RATIO = -90.0, 20.0
_SURELY_A_MASK = -9000.0


@dataclass(frozen=True)
class Gap:
    sqnr_db: float | None = None
    """None for a wrong shape, or for new NaNs or infinities."""
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    mse: float | None = None
    cosine: float | None = None
    max_steps: float | None = None
    """For a quantized tensor, the largest error in quantization steps."""
    mismatches: int | None = None
    """For integers and booleans, how many elements differ."""
    nonfinite_mismatches: int = 0
    wrong_shape: str | None = None
    power: float | None = None
    """The mean square of the reference."""

    @property
    def is_exact(self) -> bool:
        return self.max_abs_error == 0 and not (self.nonfinite_mismatches or self.mismatches)

    @property
    def rank_db(self) -> float:
        """For sorting: what has no SQNR is the worst."""
        return -math.inf if self.sqnr_db is None else self.sqnr_db

    @property
    def breakdown(self) -> str | None:
        """What no precision and no limit excuses."""
        if self.nonfinite_mismatches and not self.wrong_shape:
            return f"NaN or Inf differs in {self.nonfinite_mismatches:,} element(s)"
        return self.wrong_shape

    def beside(self, power: float) -> "Gap":
        """With a signal of that power in the place of its own, if that is more."""
        if self.sqnr_db is None or self.mse is None:
            return self
        return replace(self, sqnr_db=max(self.sqnr_db, decibels(power, self.mse)))

    def problem(self, limit_db: float) -> str | None:
        """Why an output with this gap fails, or None."""
        if self.breakdown:
            return self.breakdown
        if self.mismatches is not None:
            return f"{self.mismatches:,} integer(s) differ" if self.mismatches else None
        if self.rank_db < limit_db:
            return f"{self.rank_db:.1f} dB is below the limit of {limit_db:g} dB"
        return None


def measure(reference: Any, actual: Any, step: float | None = None) -> Gap:
    """NaNs and infinities are compared by position and kind, and are left out of the sums.

    As signal, a mask would drown any error beside it, so the rest is measured on its own too.
    """
    reference, actual = as_tensor(reference), as_tensor(actual)
    if reference.shape != actual.shape:
        return Gap(wrong_shape=f"shape {list(actual.shape)} should be {list(reference.shape)}")
    if reference.is_complex() and actual.is_complex():
        reference, actual = torch.view_as_real(reference), torch.view_as_real(actual)
    whole = _measure_all(reference, actual, step)
    if whole.sqnr_db is None or (kept := _unmasked(reference)) is None:
        return whole
    wanted, got = reference[kept].double(), actual[kept].double()
    # A bare mask has no other signal. It is added to scores, whose scale is 1.
    offset = 0 if wanted.nan_to_num(0, 0, 0).any() else 1
    rest = measure(wanted + offset, got + offset, step)
    both = worst([whole, rest])
    both = replace(both, cosine=rest.cosine, power=rest.power)
    return replace(both, nonfinite_mismatches=whole.nonfinite_mismatches)


def _unmasked(reference: torch.Tensor) -> torch.Tensor | None:
    """A mask is negative, about level, and far beyond all else. None if there is none."""
    if not (reference.is_floating_point() and reference.numel()) or reference.min() > _MILDEST_MASK:
        return None
    finite = reference.nan_to_num(0, 0, 0)
    level = float(finite.min())
    # Masks for padding and for causality add up.
    kept = finite > level / 4
    largest = float((finite * kept).abs().max())
    if level > _MILDEST_MASK or largest * _MASK_RATIO > -level or not kept.any():
        return None
    # One value that far out may as well be a log-probability.
    return kept if level <= _SURELY_A_MASK or (finite <= level + 2 * largest).sum() > 1 else None


def _measure_all(reference: torch.Tensor, actual: torch.Tensor, step: float | None) -> Gap:
    is_float, sums = reference.is_floating_point(), _Sums()
    chunks = (tensor.reshape(-1).split(_CHUNK_ELEMENTS) for tensor in (reference, actual))
    for wanted, got in zip(*chunks, strict=True):
        sums.add(wanted.double(), got.double())
    return Gap(
        sqnr_db=None if sums.new_nonfinite else decibels(sums.signal, sums.noise),
        max_abs_error=sums.max_error,
        mean_abs_error=sums.error / max(sums.count, 1),
        mse=sums.noise / max(sums.count, 1),
        cosine=sums.cosine(),
        # Dequantizing in float32 leaves one step at 1.00001.
        max_steps=round(sums.max_error / step, 3) if step else None,
        mismatches=None if is_float else int((reference != actual).sum()),
        nonfinite_mismatches=sums.nonfinite_mismatches,
        power=sums.signal / max(sums.count, 1),
    )


def worst(gaps: Iterable[Gap]) -> Gap:
    """Over samples: the worst of each figure, and the total of each count."""
    gaps = list(gaps)

    def present(field: str) -> list[Any]:
        return [value for gap in gaps if (value := getattr(gap, field)) is not None]

    return Gap(
        sqnr_db=min(gaps, key=lambda gap: gap.rank_db).sqnr_db,
        max_abs_error=max(present("max_abs_error"), default=None),
        mean_abs_error=max(present("mean_abs_error"), default=None),
        mse=max(present("mse"), default=None),
        cosine=min(present("cosine"), default=None),
        max_steps=max(present("max_steps"), default=None),
        mismatches=sum(present("mismatches")) if present("mismatches") else None,
        nonfinite_mismatches=sum(present("nonfinite_mismatches")),
        wrong_shape=next(iter(present("wrong_shape")), None),
    )


@dataclass
class _Sums:
    count: int = 0
    signal: float = 0.0
    energy: float = 0.0
    product: float = 0.0
    noise: float = 0.0
    error: float = 0.0
    max_error: float = 0.0
    nonfinite_mismatches: int = 0
    new_nonfinite: int = 0

    def add(self, wanted: torch.Tensor, got: torch.Tensor) -> None:
        difference = got - wanted
        noise = float(difference @ difference)
        if not math.isfinite(noise):
            finite = wanted.isfinite() & got.isfinite()
            differs = ~finite & ~same_values(wanted, got)
            self.nonfinite_mismatches += int(differs.sum())
            self.new_nonfinite += int((differs & ~got.isfinite()).sum())
            wanted, got, difference = wanted[finite], got[finite], difference[finite]
            noise = float(difference @ difference)
        if not difference.numel():
            return
        difference.abs_()
        self.count += difference.numel()
        self.signal += float(wanted @ wanted)
        self.energy += float(got @ got)
        self.product += float(wanted @ got)
        self.noise += noise
        self.error += float(difference.sum())
        self.max_error = max(self.max_error, float(difference.max()))

    def cosine(self) -> float:
        if self.noise == 0:
            return 1.0
        norms = math.sqrt(self.signal) * math.sqrt(self.energy)
        return max(-1.0, min(1.0, self.product / norms)) if 0 < norms < math.inf else 0.0


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT_DB
    if signal == 0 or math.isinf(noise):
        return -EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 10 * (math.log10(signal) - math.log10(noise))))
