"""A cell's operator table, and one tensor."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from opgap.artifacts.report import sections, wording
from opgap.artifacts.report.blocks import Block, Listing, Section, Text, toned
from opgap.artifacts.report.groups import Groups
from opgap.artifacts.runs.reading import SIDES, StoredRun
from opgap.artifacts.tables.rows import GapRow
from opgap.artifacts.tables.tensors import TensorRow
from opgap.cli.view import View
from opgap.configs.errors import NotFoundError

GAPS = {"local": "local", "quantization": "quant.", "accumulated": "accum.", "effect": "effect"}
LEGEND = (
    "SQNR in dB, the worst over the samples and their tapped calls. local: the backend's own error."
    " quant.: the cost of this group's precision. accum.: against the float model. effect: the"
    " outputs with this error alone."
)
_LARGEST_DIFFERENCES = 5


def operators_view(run: StoredRun, name: str, sort: str, every_row: bool) -> View:
    cell = run.cell(name)
    rows = run.gap_rows(name) if cell.files.gaps else []
    if sort != "handle":
        rows.sort(key=lambda row: _rank(row, sort))

    def blocks() -> Iterator[Block]:
        blamed = {handle for culprit in cell.culprits for handle in culprit.handles}
        wanted = blamed | {row.group_handle for row in rows if row.is_compute}
        wanted |= {
            it.debug_handle for it in rows if it.is_compute or it.writes or it.beyond_rounding
        }
        if listed := [row for row in rows if every_row or row.debug_handle in wanted]:
            yield _operator_table(listed, blamed)
            yield from _unmeasured(listed)
            yield Text(f"{LEGEND} 'in N': fused, and measured at handle N.", "quiet")
        if opened := sorted({row.debug_handle or 0 for row in run.node_rows(name)}):
            count = f"{len(opened)} operator(s) run as several nodes."
            yield Text(f"{count} To open one: --nodes {opened[0]}")
        yield from sections.whole_cell(cell, in_full=True)
        for field in ("etrecord", "etdump", "debug_buffer"):
            if path := getattr(cell.files, field):
                yield Text(wording.short_source(path), "verbatim", field)

    return View({"cell": cell, "operators": rows}, blocks())


def _unmeasured(rows: list[GapRow]) -> Iterator[Text]:
    handles: dict[str | None, list[int]] = defaultdict(list)
    for row in rows:
        if row.status == "unmeasured":
            handles[row.reason].append(row.debug_handle)
    for reason, (first, *others) in handles.items():
        who = f"Operator {first} and {len(others)} more are" if others else f"Operator {first} is"
        yield Text(f"{who} unmeasured: {reason}.", "warning")


def tensor_view(
    run: StoredRun, name: str, handle: int, sample: int, output: int, call: int
) -> View:
    found, missing = dict[str, TensorRow](), []
    for side in SIDES:
        try:
            found[side] = run.tensor(name, handle, side, sample, output, call)
        except NotFoundError as error:
            missing.append(error)
    if not found:
        raise missing[0]
    values = {side: row.to_numpy() for side, row in found.items()}

    def blocks() -> Iterator[Block]:
        if run.cell(name).files.gaps:
            which = f", sample {sample}" + f", call {call}" * run.cell(name).has_sequences
            operator = next(row for row in run.gap_rows(name) if row.debug_handle == handle)
            yield Text(wording.operator_heading(operator, which), "strong")
            yield Text(wording.short_source(operator.source), "code")
        for side, row in found.items():
            text = np.array2string(values[side], 96, precision=4, threshold=64, edgeitems=2)
            lines = [Text(it, "verbatim") for it in text.splitlines() if it.strip()]
            yield Section(side, lines, Text(_tensor_facts(row)))
        yield from (Text(str(reason), "warning") for reason in missing)
        if not missing and values["device"].shape == values["reference"].shape:
            yield _differences(values["reference"], values["device"])

    data = {side: vars(row) | {"data": values[side]} for side, row in found.items()}
    return View(data, blocks())


def _rank(row: GapRow, gap: str) -> float:
    value: float | None = getattr(row, f"{gap}_sqnr_db")
    if value is not None:
        return value
    return -math.inf if getattr(row, f"{gap}_nonfinite_mismatches", None) else math.inf


def _operator_table(rows: list[GapRow], blamed: set[int]) -> Listing:
    shown = [
        gap
        for gap in GAPS
        if gap == "local" or any(getattr(row, f"{gap}_sqnr_db") is not None for row in rows)
    ]
    has_methods, groups = len({row.method for row in rows}) > 1, Groups(rows)

    def columns(row: GapRow) -> list[Text]:
        is_blamed, output = row.debug_handle in blamed, f".{row.output_index}"
        figures = [wording.gap_text(row, gap) for gap in shown]
        if row.status != "measured":
            figures = [f"in {row.group_handle}" if row.status == "fused" else "none"]
        handle = f"{'* ' * is_blamed}{row.debug_handle}{output * bool(row.output_index)}"
        names = (
            groups.name(row),
            wording.module_name(replace(row, module=groups.module(row)), has_methods),
        )
        return toned(
            [handle, *names, wording.operator_place(row), *figures], "bad" if is_blamed else ""
        )

    headings = ">handle", "operator", "module", "=runs in", *(f">{GAPS[it]}" for it in shown)
    return Listing("", headings, [*map(columns, rows)])


def _tensor_facts(row: TensorRow) -> str:
    facts = [f"{row.dtype} {list(row.shape)}"]
    if row.min is not None and row.max is not None:
        facts.append(f"stored from {row.min:.6g} to {row.max:.6g}")
    if row.scale is not None:
        facts.append(f"scale {row.scale:.6g}, zero point {row.zero_point} (shown dequantized)")
    if row.nan_count:
        facts.append(f"{row.nan_count:,} NaN")
    return ", ".join(facts)


def _differences(reference: npt.NDArray[Any], device: npt.NDArray[Any]) -> Section:
    differs = (reference != device) & ~(np.isnan(reference) & np.isnan(device))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(device.astype(np.float64) - reference), nan=np.inf)
    places = np.flatnonzero(differs)
    lines = [
        Text(
            f"{[*map(int, np.unravel_index(at, differs.shape))]}: device {device.flat[at]:.6g},"
            f" reference {reference.flat[at]:.6g}"
        )
        for at in places[
            np.argsort(-np.ravel(errors)[places], kind="stable")[:_LARGEST_DIFFERENCES]
        ]
    ]
    count = f"{len(places):,} of {differs.size:,} elements differ"
    return Section(f"{count}. The furthest" if lines else count, lines)
