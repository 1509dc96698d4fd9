"""A cell's operator table, and one tensor."""

import dataclasses
import math
from collections import defaultdict
from typing import Any

import numpy as np
import numpy.typing as npt
from rich.console import Console
from rich.table import Table

from opgap.artifacts.report import wording
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.runs.reading import SIDES, StoredRun
from opgap.artifacts.tables.rows import GapRow
from opgap.artifacts.tables.tensors import TensorRow
from opgap.cli.cures import print_cure
from opgap.cli.summary import print_cell
from opgap.cli.terminal import listing, plain, print_json
from opgap.configs.errors import NotFoundError

GAPS = {"local": "local", "quantization": "quant.", "accumulated": "accum.", "effect": "effect"}
LEGEND = (
    "SQNR in dB, the worst over the samples and their tapped calls. local: the backend's own error."
    " quant.: the cost of this group's precision. accum.: against the float model. effect: the"
    " outputs with this error alone."
)
_LARGEST_DIFFERENCES = 5


def print_operators(
    console: Console, run: StoredRun, name: str, sort: str, every_row: bool, as_json: bool
) -> None:
    cell = run.cell(name)
    rows = run.gap_rows(name) if cell.files.gaps else []
    if sort != "handle":
        rows.sort(key=lambda row: _rank(row, sort))
    if as_json:
        print_json({"cell": cell, "operators": rows})
        return
    if rows:
        blamed = {handle for culprit in cell.culprits for handle in culprit.handles}
        wanted = blamed | {row.group_handle for row in rows if row.is_compute}
        listed = [
            row
            for row in rows
            if every_row
            or row.is_compute
            or row.writes
            or row.beyond_rounding
            or row.debug_handle in wanted
        ]
        console.print(_operator_table(listed, blamed))
        _print_unmeasured(console, listed)
        console.print(plain(f"{LEGEND} 'in N': fused, and measured at handle N.", "dim"))
        console.print()
        console.print(plain(wording.facts_text(cell)))
        if opened := sorted({row.debug_handle or 0 for row in run.node_rows(name)}):
            hint = (
                f"{len(opened)} operator(s) run as several nodes. To open one: --nodes {opened[0]}"
            )
            console.print(plain(hint))
    _print_findings(console, cell)


def _print_unmeasured(console: Console, rows: list[GapRow]) -> None:
    handles: dict[str | None, list[int]] = defaultdict(list)
    for row in rows:
        if row.status == "unmeasured":
            handles[row.reason].append(row.debug_handle)
    for reason, (first, *others) in handles.items():
        who = f"Operator {first} and {len(others)} more are" if others else f"Operator {first} is"
        console.print(plain(f"{who} unmeasured: {reason}.", "yellow"))


def _print_findings(console: Console, cell: CellReport) -> None:
    print_cell(console, cell, len(cell.culprits), in_full=True)
    if cell.cure:
        print_cure(console, cell, cell.cure)
    for field in ("etrecord", "etdump", "debug_buffer"):
        if path := getattr(cell.files, field):
            console.print(plain(f"{field}: {wording.short_source(path)}"), soft_wrap=True)
    for note in wording.notes(cell):
        console.print(plain("Warning: ", "yellow") + plain(note))


def print_tensor(
    console: Console,
    run: StoredRun,
    name: str,
    handle: int,
    sample: int,
    output_index: int,
    call: int,
    as_json: bool,
) -> None:
    found: dict[str, TensorRow] = {}
    missing = []
    for side in SIDES:
        try:
            found[side] = run.tensor(name, handle, side, sample, output_index, call)
        except NotFoundError as error:
            missing.append(error)
    if not found:
        raise missing[0]
    values = {side: row.to_numpy() for side, row in found.items()}
    if as_json:
        print_json(
            {
                side: {**dataclasses.asdict(row), "data": values[side].tolist()}
                for side, row in found.items()
            }
        )
        return
    if run.cell(name).files.gaps:
        at_call = f", call {call}" if run.cell(name).has_sequences else ""
        operator = next(row for row in run.gap_rows(name) if row.debug_handle == handle)
        console.print(
            plain(
                f"Handle {handle}, sample {sample}{at_call}:"
                f" {operator.op} in {operator.module or '(root)'}",
                "bold",
            )
        )
        console.print(plain(wording.short_source(operator.source), "cyan"), soft_wrap=True)
    for side, row in found.items():
        console.print()
        console.print(plain(f"{side}: ", "bold") + plain(_tensor_facts(row)))
        text = np.array2string(
            values[side], precision=4, threshold=64, edgeitems=2, max_line_width=console.width
        )
        console.print(plain("\n".join(line for line in text.splitlines() if line.strip())))
    for reason in missing:
        console.print(plain(f"\n{reason}", "yellow"))
    if not missing and values["device"].shape == values["reference"].shape:
        _print_differences(console, values["reference"], values["device"])


def _rank(row: GapRow, gap: str) -> float:
    value: float | None = getattr(row, f"{gap}_sqnr_db")
    if value is not None:
        return value
    return -math.inf if getattr(row, f"{gap}_nonfinite_mismatches", None) else math.inf


def _operator_table(rows: list[GapRow], blamed: set[int]) -> Table:
    shown = [
        gap
        for gap in GAPS
        if gap == "local" or any(getattr(row, f"{gap}_sqnr_db") is not None for row in rows)
    ]
    has_methods = len({row.method for row in rows}) > 1
    table = listing(">handle", "operator", "module", "=runs in", *(f">{GAPS[it]}" for it in shown))
    for row in rows:
        is_blamed = row.debug_handle in blamed
        handle = (
            f"{'* ' * is_blamed}{row.debug_handle}{f'.{row.output_index}' * bool(row.output_index)}"
        )
        figures = [plain(wording.gap_text(row, gap)) for gap in shown]
        if row.status != "measured":
            figures = [plain(f"in {row.group_handle}" if row.status == "fused" else "none", "dim")]
        columns = (
            handle,
            wording.operator_name(row),
            wording.module_name(row, has_methods),
            wording.operator_place(row),
        )
        table.add_row(*map(plain, columns), *figures, style="bold red" if is_blamed else None)
    return table


def _tensor_facts(row: TensorRow) -> str:
    facts = [f"{row.dtype} {list(row.shape)}"]
    if row.min is not None and row.max is not None:
        facts.append(f"stored from {row.min:.6g} to {row.max:.6g}")
    if row.scale is not None:
        facts.append(f"scale {row.scale:.6g}, zero point {row.zero_point} (shown dequantized)")
    if row.nan_count:
        facts.append(f"{row.nan_count:,} NaN")
    return ", ".join(facts)


def _print_differences(
    console: Console, reference: npt.NDArray[Any], device: npt.NDArray[Any]
) -> None:
    differs = (reference != device) & ~(np.isnan(reference) & np.isnan(device))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(device.astype(np.float64) - reference), nan=np.inf)
    places = np.flatnonzero(differs)
    count = f"{len(places):,} of {differs.size:,} elements differ"
    console.print(plain(f"\n{count}. The furthest:" if len(places) else f"\n{count}.", "bold"))
    for flat in places[np.argsort(-np.ravel(errors)[places], kind="stable")[:_LARGEST_DIFFERENCES]]:
        index = [int(part) for part in np.unravel_index(flat, differs.shape)]
        console.print(
            plain(
                f"  {index}: device {device.flat[flat]:.6g}, reference {reference.flat[flat]:.6g}"
            )
        )
