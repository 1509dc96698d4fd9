"""The device's buffers and written inputs against the float model's, after every call."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from opgap.artifacts.report.calls import StateGap
from opgap.artifacts.tables.rows import HandleRow
from opgap.artifacts.tables.state import stored_shape
from opgap.artifacts.tables.tensors import TensorRow
from opgap.configs.precisions import INT8
from opgap.tasks.engine.compare.sample_tensors import SampleTensors
from opgap.tasks.graphs.gaps import Gap, measure
from opgap.tasks.graphs.tensors import from_row

_MOST_ROWS_NAMED = 4


def compare_state(
    sample_tensors: SampleTensors, operators: Mapping[int, HandleRow], limit_db: float
) -> Iterator[StateGap]:
    reference, device = sample_tensors.reference_log, sample_tensors.device_log
    for call in device.calls:
        for name in (it for it in device.written_in(call) if it in reference.written_in(call)):
            right, wrong = reference.stored(name, call), device.stored(name, call)
            misplaced = None
            if (right.changed_axis, right.changed_rows) == (wrong.changed_axis, wrong.changed_rows):
                gap = measure(_as_stored(right), _as_stored(wrong))
            else:
                gap, misplaced = _compare_wholes(sample_tensors, right, name, call)
            handle = right.debug_handle or 0
            yield StateGap(
                name=name,
                handle=handle,
                module=operators[handle].module,
                sqnr_db=gap.sqnr_db,
                first_call=call if misplaced or gap.problem(limit_db) else None,
                misplaced=misplaced,
            )


def worst_of_each(gaps: Iterable[StateGap]) -> list[StateGap]:
    """One for each buffer, the worst first."""

    def rank(gap: StateGap) -> float:
        return -math.inf if gap.sqnr_db is None else gap.sqnr_db

    by_name: dict[str, list[StateGap]] = defaultdict(list)
    for gap in gaps:
        by_name[gap.name].append(gap)
    merged = []
    for own in by_name.values():
        first = min((it.first_call for it in own if it.first_call is not None), default=None)
        misplaced = next(filter(None, (it.misplaced for it in own)), None)
        merged.append(
            min(own, key=rank).model_copy(update={"first_call": first, "misplaced": misplaced})
        )
    return sorted(merged, key=lambda gap: (not gap.misplaced, rank(gap)))


def _as_stored(row: TensorRow) -> torch.Tensor:
    return from_row(replace(row, shape=stored_shape(row)))


def _compare_wholes(
    sample_tensors: SampleTensors, stored: TensorRow, name: str, call: int
) -> tuple[Gap, str | None]:
    """Over the elements that either has changed."""
    right, in_float = sample_tensors.reference_log.with_changes(name, call)
    wrong, on_device = sample_tensors.device_log.with_changes(name, call)
    if right.shape != wrong.shape:
        return measure(right, wrong), None
    either, axis = in_float | on_device, stored.changed_axis
    gap = measure(right[either], wrong[either])
    if axis is None or not stored.changed_rows or right.dim() < 2:
        return gap, None
    ours, theirs = (
        it.movedim(axis, 0).flatten(1).any(1).nonzero().flatten().tolist()
        for it in (in_float, on_device)
    )
    # Rounding may change a row by a hair, or leave one as it was.
    if {*theirs} <= {*ours} or gap.rank_db > INT8.limit_db:
        return gap, None
    return gap, f"call {call} writes {_rows(theirs)}, and the float model {_rows(ours)}"


def _rows(rows: Sequence[int]) -> str:
    if len(rows) > 1 and rows[-1] - rows[0] == len(rows) - 1:
        return f"rows {rows[0]} to {rows[-1]}"
    more = " and more" * (len(rows) > _MOST_ROWS_NAMED)
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_MOST_ROWS_NAMED]))}{more}"
