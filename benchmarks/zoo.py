"""Checks the latest run's cells by another route, and prints the zoo's table.

python -m benchmarks.zoo [STORE]
"""

import json
import os
import sys
from typing import Any

import opgap
from benchmarks.measuring import measure, print_table
from benchmarks.plain_routes import environment
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.report.wording import culprit_text, verdict_text
from opgap.artifacts.store.opening import open_store
from opgap.tasks.workers.resources import default_worker_count


def main(location: str | None = None) -> None:
    store = open_store(location).location
    run = opgap.open_run(store=store)
    os.environ.update(environment())
    check = [sys.executable, "-m", "benchmarks.second_route", store, run.id]
    outputs = measure([[*check, cell.name] for cell in run.cells], default_worker_count()).outputs
    checked = list(zip(run.cells, map(json.loads, outputs), strict=True))
    print_table(
        ["cell", "verdict", "operators measured", "stock script", "same outputs", "its facts"],
        (_verdict_row(*pair) for pair in checked),
    )
    print_table(
        ["cell", "culprit", "effect", "fake-quantized alone", "rank there", "left in float"],
        (row for pair in checked for row in _culprit_rows(*pair)),
    )
    print_table(
        ["cell", "the worst nodes when fake-quantized alone"],
        (
            [cell.name, ", ".join(f"{name} {sqnr:.1f} dB" for name, sqnr in found["worst"])]
            for cell, found in checked
            if found.get("worst")
        ),
    )


def _verdict_row(cell: CellReport, found: dict[str, Any]) -> list[object]:
    counts = f"{cell.operators.measured} of {cell.operators.total}"
    same = {True: "to the bit", False: "NO", None: ""}[found.get("is_identical")]
    stock = f"{found['sqnr_db']:.1f} dB" if same else "lowers"
    facts = (
        f"{it} {found[it]:,.6g}" for it in ("partitions", "cycles", "simulated_db") if it in found
    )
    return [cell.name, verdict_text(cell), counts, stock, same, ", ".join(facts)]


def _culprit_rows(cell: CellReport, found: dict[str, Any]) -> list[list[object]]:
    return [
        [
            cell.name,
            culprit_text(culprit),
            f"{culprit.effect_sqnr_db:.1f} dB",
            f"{alone_db:.1f} dB",
            f"{rank} of {found['scanned']}",
            f"{spared_db:.1f} dB",
        ]
        for culprit, (alone_db, rank, spared_db) in zip(
            cell.culprits, found["culprits"], strict=False
        )
    ]


if __name__ == "__main__":
    main(*sys.argv[1:])
