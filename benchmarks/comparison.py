"""opgap beside ExecuTorch's Inspector, on resnet18 and MiniLM in fp32 and int8."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import (
    HERE,
    ROUNDS,
    Cost,
    judged,
    measure,
    measure_sweep,
    median_of,
    print_table,
)
from opgap.artifacts.report.schema import CellReport, Report
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import GapRow

_SWEEP = HERE / "comparison.yaml"
_CELLS = [(model, precision) for model in ("resnet18", "minilm") for precision in ("fp32", "int8")]
_DOWNLOAD = "from benchmarks.inspector_recipe import load; load('resnet18'); load('minilm')"
_EXPORT = sys.executable, "-m", "benchmarks.only_export"
_RECORD = sys.executable, "-m", "benchmarks.empty_flow"


def compare_with_inspector(folder: Path) -> None:
    # Neither side pays for the download, or for reading the libraries from disk.
    measure([[sys.executable, "-c", _DOWNLOAD]])
    # The longest first, as opgap does.
    recipes = [[sys.executable, "-m", "benchmarks.inspector_recipe", *it] for it in _CELLS[::-1]]
    rounds = []
    for number in range(ROUNDS):
        pairs, store = measure(recipes, at_once=2), ("--store", folder / str(number))
        (first, report), (second, _) = (measure_sweep(_SWEEP, *store) for _ in range(2))
        floors = measure([_EXPORT]), measure([_RECORD]), measure([_EXPORT, _RECORD], at_once=2)
        rounds.append((pairs, first, second, *floors))
    in_pairs, cold, again, exported, recorded, both = map(median_of, zip(*rounds, strict=True))
    inspected = [json.loads(output) for output in in_pairs.outputs[::-1]]

    def row(name: str, cost: Cost, measured: str, most: float | None = None) -> list[object]:
        against = judged(cost.wall_s / in_pairs.wall_s, most) if most else ""
        return [
            name,
            cost.wall_text,
            against,
            f"{cost.cpu_s:.0f} s",
            f"{cost.peak_mb} MB",
            measured,
        ]

    print_table(
        [
            "run",
            "wall",
            "against the Inspector",
            "CPU",
            "peak, all processes",
            "operators measured",
        ],
        [
            row(
                "Inspector, two at a time",
                in_pairs,
                f"{sum(it['alone'] for it in inspected)} alone",
            ),
            row("opgap, empty store", cold, _measured(report), 0.5),
            row("opgap, next night", again, _measured(report), 0.1),
            row("only exporting both models", exported, "", 0.1),
            row("only an empty flow in Prefect", recorded, "", 0.1),
            row("those two side by side", both, "", 0.1),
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
