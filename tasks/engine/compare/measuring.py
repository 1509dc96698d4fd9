"""Measures every group on one call, and tells a backend's fault from its rounding."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from opgap.configs.precisions import INT8
from opgap.tasks.engine.compare.evidence import CallTensors
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.overflow import find_overflow
from opgap.tasks.graphs.evaluation import CANNOT_COMPUTE
from opgap.tasks.graphs.gaps import Gap, worst
from opgap.tasks.graphs.operators import base_name

# Honest kernels stay above these, also when they accumulate in the tensor's own type.
_ROUNDING_DB = {torch.float16: 35.0, torch.bfloat16: 20.0}
_FLOAT_ROUNDING_DB = 80.0
_QUANTIZATION_NOISE_RATIO = 4.0
_SUMS = ("mean", "sum", "avg_pool")
_SUM_ROUNDINGS = 8
# What a few roundings to fp16 leave, and how far an estimate of many may be off.
_ONE_ROUNDING_DB, _ESTIMATE_DB = 60.0, 8.0


@dataclass(frozen=True)
class Measurement:
    local: Gap
    quantization: Gap | None
    accumulated: Gap | None
    is_fault: bool
    """The local error is more than rounding."""
    reads_broken_input: bool
    """An earlier group handed it a new NaN, an overflow, or the wrong shape."""
    overflow: float | None = None
    """The value beyond the range of fp16 that explains its error."""
    sample: int = 0
    call: int = 0
    half_sum: int | None = None
    """If fp16 arithmetic explains its error, the length of its sums. 0 for lost tiny values."""

    @property
    def own_db(self) -> float:
        return min(gap.rank_db for gap in (self.local, self.quantization) if gap)

    @property
    def loses_precision(self) -> bool:
        """The target's precision alone changes its result."""
        return bool(self.quantization and not self.quantization.is_exact)

    def merged(self, other: "Measurement") -> "Measurement":
        """The worst of two samples or calls."""
        worse = min(self, other, key=lambda it: (not it.is_fault, it.own_db))
        return Measurement(
            local=worst([self.local, other.local]),
            quantization=_worst_known(self.quantization, other.quantization),
            accumulated=_worst_known(self.accumulated, other.accumulated),
            is_fault=self.is_fault or other.is_fault,
            reads_broken_input=self.reads_broken_input or other.reads_broken_input,
            overflow=self.overflow or other.overflow,
            sample=worse.sample,
            call=worse.call,
            half_sum=worse.half_sum,
        )


def _worst_known(*gaps: Gap | None) -> Gap | None:
    known = [gap for gap in gaps if gap]
    return worst(known) if known else None


def measure_groups(tensors: CallTensors) -> dict[Group, Measurement | str]:
    """A measurement for each group, or the reason that there is none."""
    results: dict[Group, Measurement | str] = {}
    broken: set[Node] = set()
    for group in tensors.evidence.groups.values():
        try:
            if reason := tensors.why_unmeasured(group):
                results[group] = reason
                continue
            change = tensors.accumulated(group)
            accumulated = change.gap(group.step) if change else None
            if accumulated and accumulated.sqnr_db is None:
                broken.add(group.node)
            local = tensors.local(group).gap(group.step)
            change = tensors.quantization(group)
        except CANNOT_COMPUTE as error:
            reason = str(error).partition("\n")[0]
            results[group] = f"PyTorch could not recompute it from the device's inputs: {reason}"
            continue
        quantization = change.gap() if change else None
        reads_broken_input = not broken.isdisjoint(group.reads)
        # Backends differ in what they make of a NaN, and none of them caused it.
        is_fault = not reads_broken_input and is_beyond_rounding(
            local, quantization, group.rounds_as
        )
        is_fault = is_fault and not _is_cancellation(tensors, group, local)
        is_fault = is_fault and not _is_spread_rounding(group, local, quantization)
        if group.tap.is_symbolic and len(group.handles) == 1:
            is_fault = not (local.is_exact or reads_broken_input)
        half_sum = None if reads_broken_input else _half_sum(tensors, group, local)
        is_fault = is_fault and half_sum is None
        overflow = _overflow(tensors, group, quantization, is_fault)
        # The HTP keeps such a value finite, and later kernels make nonsense of it.
        broken.update([group.node] if overflow else [])
        results[group] = Measurement(
            local,
            quantization,
            accumulated,
            is_fault,
            reads_broken_input,
            overflow,
            tensors.number,
            tensors.call,
            half_sum,
        )
    return results


def _half_sum(tensors: CallTensors, group: Group, local: Gap) -> int | None:
    """An error is excused only if it is about as large as that arithmetic makes it."""
    if not tensors.evidence.in_half or local.is_exact or local.wrong_shape:
        return None
    # The least value that becomes zero can matter, as the epsilon of a norm does.
    if not (expected := tensors.in_half(group)) or (
        expected[1] and local.rank_db > _ONE_ROUNDING_DB
    ):
        return None
    expected_db = expected[0].gap().rank_db
    is_alike = expected_db == local.rank_db or abs(expected_db - local.rank_db) <= _ESTIMATE_DB
    return expected[1] if is_alike else None


def _overflow(
    tensors: CallTensors, group: Group, quantization: Gap | None, is_fault: bool
) -> float | None:
    if group.rounds_as != torch.float16:
        return None
    fails_in_half = quantization is not None and quantization.rank_db < _ROUNDING_DB[torch.float16]
    return find_overflow(tensors, group, fails_in_half) if fails_in_half or is_fault else None


def _is_spread_rounding(group: Group, local: Gap, quantization: Gap | None) -> bool:
    """Through several quantized layers, with no float model to say how much error is usual."""
    is_unknown = quantization is None and group.quantizes_inside and local.mismatches is None
    return is_unknown and local.rank_db >= INT8.limit_db


def _is_cancellation(tensors: CallTensors, group: Group, local: Gap) -> bool:
    """A sum near zero has a poor SQNR, though its error is tiny beside what was summed."""
    is_sum = base_name(group.reference_node).removeprefix("adaptive_").startswith(_SUMS)
    return is_sum and is_within_input_rounding(tensors, group, local)


def is_within_input_rounding(tensors: CallTensors, group: Group, local: Gap) -> bool:
    if not group.dtype.is_floating_point or local.sqnr_db is None:
        return False
    terms = (tensors.device_value(node) for node in group.reads)
    sizes = [
        float(term.abs().max())
        for term in terms
        if isinstance(term, torch.Tensor) and term.numel() and term.is_floating_point()
    ]
    allowed = _SUM_ROUNDINGS * torch.finfo(group.rounds_as).eps * max(sizes, default=0.0)
    return (local.max_abs_error or 0.0) <= allowed < math.inf


def is_beyond_rounding(local: Gap, quantization: Gap | None, dtype: torch.dtype) -> bool:
    if local.wrong_shape or local.nonfinite_mismatches:
        return True
    if local.mismatches is not None:
        return local.mismatches > 0
    if local.max_steps is not None:
        # Kernels with 16-bit activations approximate about as much as those for fp16 do.
        is_wide = dtype.itemsize > 1 and local.rank_db >= _ROUNDING_DB[torch.float16]
        if local.max_steps <= 1 or is_wide:
            return False
    elif local.rank_db >= _ROUNDING_DB.get(dtype, _FLOAT_ROUNDING_DB):
        return False
    # A group that quantizes inside itself may round there in another, equally good way.
    allowed = _QUANTIZATION_NOISE_RATIO * (quantization.mse or 0.0) if quantization else 0.0
    return (local.mse or 0.0) > allowed
