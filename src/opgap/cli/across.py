"""One operator on every target and processor of its model."""

from dataclasses import dataclass

from opgap.artifacts.report import wording
from opgap.artifacts.report.blocks import Block, Listing, Text, toned
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import GapRow
from opgap.cli.details import GAPS, LEGEND
from opgap.cli.view import View
from opgap.configs.errors import NotFoundError


@dataclass(frozen=True)
class OnTarget:
    target: str
    verdict: str
    ran_on: str | None
    cpu: str | None
    """The emulated core."""
    cause: str | None = None
    """If it is a culprit there."""
    operator: GapRow | None = None
    measured: GapRow | None = None
    """Its own row, or that of its fusion group."""
    reason: str | None = None
    """Why it was not measured."""


def across_view(run: StoredRun, model: str, handle: int, output_index: int) -> View:
    cells = [cell for cell in run.report.cells if cell.model.lower() == model.lower()]
    tables = {it.name: run.operator_rows(it.name) for it in cells if it.files.handles}
    rows = [row for table in tables.values() for row in table]
    own = [row for row in rows if row.debug_handle == handle]
    if not own:
        last = max((row.debug_handle for row in rows), default=None)
        raise NotFoundError(f"{model} has {f'handles 1 to {last}' if last else 'no operators'}.")
    if (operator := next((it for it in own if it.output_index == output_index), None)) is None:
        outputs = ", ".join(map(str, sorted({row.output_index for row in own})))
        raise NotFoundError(f"The outputs of handle {handle} are {outputs}.")
    found = [_on_target(cell, tables.get(cell.name, []), operator) for cell in cells]
    headings = (
        "target",
        "verdict",
        "on",
        "=runs in",
        "group",
        *(f">{it}" for it in GAPS.values()),
        "culprit",
    )
    blocks: list[Block] = [
        Text(wording.operator_heading(operator), "strong"),
        Text(wording.short_source(operator.source), "code"),
        Listing("", headings, [*map(_columns, found)]),
        *(Text(f"{it.target}: {it.reason}", "warning") for it in found if it.reason),
        Text(f"{LEGEND} A fused operator has the figures of its whole group.", "quiet"),
    ]
    return View({"model": cells[0].model, "handle": handle, "targets": found}, blocks)


def _on_target(cell: CellReport, table: list[GapRow], wanted: GapRow) -> OnTarget:
    known = cell.target, cell.verdict, cell.ran_on, cell.cpu
    handle, by_key = wanted.debug_handle, {(it.debug_handle, it.output_index): it for it in table}
    row = by_key.get((handle, wanted.output_index))
    if row and (row.op, row.module) != (wanted.op, wanted.module):
        return OnTarget(*known, reason=f"there this handle is {row.op} in {row.module}.")
    cause = next((it.cause for it in cell.culprits if handle in it.handles), None)
    if not (row and cell.files.gaps):
        failure = cell.error and f"it failed at {cell.error.stage}."
        return OnTarget(
            *known, cause, reason=cell.not_run_reason or failure or "it has no figures."
        )
    group = by_key.get((row.group_handle or 0, 0)) if row.status == "fused" else row
    if group is None or group.status != "measured":
        return OnTarget(*known, cause, row, reason=f"{row.reason or 'it was not measured'}.")
    return OnTarget(*known, cause, row, group)


def _columns(it: OnTarget) -> list[Text]:
    handles = it.measured.handles if it.measured else ()
    group = ", ".join(map(str, handles)) if len(handles) > 1 else ""
    place = wording.operator_place(it.operator) if it.operator else ""
    gaps = (wording.gap_text(it.measured, gap) if it.measured else "" for gap in GAPS)
    return toned(
        [it.target, it.verdict, it.cpu or it.ran_on or "", place, group, *gaps, it.cause or ""],
        "bad" if it.cause else "",
    )
