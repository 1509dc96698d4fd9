"""opgap beside ExecuTorch's Inspector, on resnet18 and MiniLM in fp32 and int8."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import HERE, Cost, judged, measure, measure_sweep, print_table
from opgap.artifacts.report.schema import CellReport, Report
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import GapRow

_SWEEP = HERE / "comparison.yaml"
_CELLS = [(model, precision) for model in ("resnet18", "minilm") for precision in ("fp32", "int8")]
_DOWNLOAD = "from benchmarks.inspector_recipe import load; load('resnet18'); load('minilm')"


def compare_with_inspector(folder: Path) -> None:
    # Neither side pays for the download, or for reading the libraries from disk.
    measure([[sys.executable, "-c", _DOWNLOAD]])
    recipes = [[sys.executable, "-m", "benchmarks.inspector_recipe", *cell] for cell in _CELLS]
    baseline = measure(recipes)
    # The longest first, as opgap does.
    in_pairs = measure(recipes[::-1], at_once=2)
    # This one also creates Prefect's database.
    cold, report = measure_sweep(_SWEEP, "--store", folder / "all")
    again, _ = measure_sweep(_SWEEP, "--store", folder / "all")
    selective, partial = measure_sweep(_SWEEP, "--store", folder / "failing", "--taps", "failing")
    inspected = [json.loads(output) for output in baseline.outputs]

    def row(name: str, cost: Cost, measured: str, most: float | None = None) -> list[object]:
        ratio = cost.wall_s / in_pairs.wall_s
        against = f"{ratio:.2f} ×" if most is None else judged(ratio, most)
        seconds = (f"{value:.0f} s" for value in (cost.wall_s, cost.cpu_s))
        return [name, *seconds, f"{cost.peak_mb} MB", measured, against]

    alone = f"{sum(cell['alone'] for cell in inspected)} alone"
    print_table(
        [
            "run",
            "wall",
            "CPU",
            "peak, all processes",
            "operators measured",
            "wall against two at a time",
        ],
        [
            row("Inspector, one after another", baseline, alone),
            row("Inspector, two at a time", in_pairs, alone),
            row("opgap, empty store", cold, _measured(report), 0.6),
            row("opgap, empty store, `--taps failing`", selective, _measured(partial)),
            row("opgap, next night", again, _measured(report), 0.18),
        ],
    )
    print_table(
        ["cell", "Inspector's peak", "opgap's largest worker", "Inspector's rows", "opgap's rows"],
        _by_cell(report, inspected),
    )


def _measured(report: Report) -> str:
    alone = sum(map(_alone, report.cells))
    fused = sum(cell.operators.measured for cell in report.cells) - alone
    return f"{alone} alone, {fused} in fusion groups"


def _by_cell(report: Report, inspected: list[dict[str, int]]) -> Iterator[list[object]]:
    for cell, theirs in zip(report.cells, inspected, strict=True):
        peak_mb, counts = max(cell.peak_mb.values()), cell.operators
        yield [
            cell.name,
            f"{theirs['peak_mb']} MB",
            f"{peak_mb} MB, {judged(peak_mb / theirs['peak_mb'], 1)}",
            f"{theirs['rows']}; {theirs['alone']} operators alone",
            f"{counts.measured} of {counts.total} operators; {_alone(cell)} alone",
        ]


def _alone(cell: CellReport) -> int:
    """The compute operators that are in no fusion group with another."""
    rows = read_rows(Path(str(cell.files.gaps)), GapRow)
    compute = {row.debug_handle for row in rows if row.is_compute}
    members = [compute.intersection(row.handles) for row in rows if row.status == "measured"]
    return len({min(handles) for handles in members if len(handles) == 1})
