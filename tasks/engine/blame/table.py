"""The gap table: a row for every operator, with its figures or the reason that it has none."""

from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

from opgap.artifacts.tables.placement import Placement
from opgap.artifacts.tables.rows import GapRow, HandleRow
from opgap.tasks.engine.blame.survey import Survey
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.measuring import Measurement
from opgap.tasks.graphs.tensors import dtype_name

_FIGURES = [it.name.removeprefix("local_") for it in fields(GapRow) if it.name.startswith("local_")]


def build_table(survey: Survey) -> list[GapRow]:
    case, results = survey.case, survey.results
    own: dict[int, list[Group]] = defaultdict(list)
    member_of: dict[int, Group] = {}
    for group in results:
        own[group.tap.debug_handle].append(group)
        for handle in group.handles:
            member_of.setdefault(handle, group)
    effects: dict[Group, float | None] = {}
    for finding in sorted([*survey.findings, *survey.hidden], key=lambda it: it.rank):
        effects.setdefault(finding.suspect.group, finding.effect.sqnr_db)
    rows, no_taps_reason = [], None if case.capture else case.why_no_capture
    for operator in case.operators:
        handle = operator.debug_handle
        row = _blank_row(operator, case.placements.get(handle, Placement()))
        if handle in own:
            groups = sorted(own[handle], key=lambda group: group.tap.output_index)
            rows += [_group_row(row, group, results[group], effects.get(group)) for group in groups]
        elif handle in member_of:
            rows.append(_member_row(row, member_of[handle], results[member_of[handle]]))
        else:
            rows.append(replace(row, reason=no_taps_reason or _why_untapped(operator)))
    return rows


def _blank_row(operator: HandleRow, placement: Placement) -> GapRow:
    return replace(
        GapRow.blank(operator),
        delegated=placement.is_delegated,
        partition=placement.partition,
        et_debug_handles=placement.et_debug_handles,
    )


def _group_row(
    row: GapRow, group: Group, result: Measurement | str, effect_db: float | None
) -> GapRow:
    row = replace(
        row,
        output_index=group.tap.output_index,
        group_handle=group.tap.debug_handle,
        handles=group.handles,
        dtype=dtype_name(group.dtype),
    )
    if isinstance(result, str):
        return replace(row, reason=result)
    figures: dict[str, Any] = {
        f"{kind}_{figure}": getattr(gap, figure)
        for kind, gap in (("local", result.local), ("accumulated", result.accumulated))
        for figure in _FIGURES
        if gap
    }
    return replace(
        row,
        status="measured",
        reason=result.local.wrong_shape,
        quantization_sqnr_db=result.quantization.sqnr_db if result.quantization else None,
        effect_sqnr_db=effect_db,
        beyond_rounding=result.is_fault,
        call=result.call,
        **figures,
    )


def _member_row(row: GapRow, group: Group, result: Measurement | str) -> GapRow:
    row = replace(row, group_handle=group.tap.debug_handle)
    if isinstance(result, str):
        return replace(row, reason=result)
    return replace(row, status="fused", reason=f"measured with operator {group.tap.debug_handle}")


def _why_untapped(operator: HandleRow) -> str:
    if operator.writes:
        return "this target's program has no such state"
    if operator.dtype is None:
        return "it is a check, or a number that no tensor depends on"
    if not operator.is_compute:
        return "it computes nothing, and no tapped operator of this target reads it"
    return "no tapped operator of this target reads it"
