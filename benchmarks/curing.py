"""`opgap fix` on a classifier, beside torchao's stock recipes: size, accuracy and time."""

import json
import os
import sys
from pathlib import Path

import yaml

from benchmarks.measuring import HERE, OPGAP, judged, measure, measure_sweep, print_table
from opgap.artifacts.report.schema import Report

_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MOST_OF_FLOAT_SIZE, _MOST_SECONDS = 0.3, 300


def cure_classifier(folder: Path) -> None:
    if not (table := os.environ.get("SST2")):
        print("Not run. Set SST2 to a TSV file with the columns sentence and label, as in GLUE.")
        return
    rows: list[list[object]] = []
    for recipe in ("float", "8da8w", "8da8w+embedding", "8da4w"):
        cost = measure([[sys.executable, HERE / "stock_recipes.py", recipe, _MODEL, table]])
        found = json.loads(cost.outputs[0].splitlines()[-1])
        rows.append([recipe, found["bytes"], f"{found['accuracy']:.4f}", f"{cost.wall_s:.0f} s"])
    model = {"source": f"hf:{_MODEL}", "inputs": table, "metrics": {"accuracy": {"max_drop": 0.01}}}
    (folder / "sweep.yaml").write_text(
        yaml.safe_dump({"models": [model], "targets": "xnnpack-int8"})
    )
    store = "--store", folder / "store"
    first, gap = measure_sweep(folder / "sweep.yaml", *store)
    second = measure(
        [[OPGAP, "fix", *store, "--output", folder / "fix", "--json"]], statuses=(0, 1)
    )
    cured = Report.model_validate_json(second.outputs[0]).cells[0]
    for name, cost, cell in (("opgap run", first, gap.cells[0]), ("opgap fix", second, cured)):
        figure = f"{cell.metrics[0].device:.4f} (float: {cell.metrics[0].reference:.4f})"
        rows.append([f"{name}: {cell.verdict}", cell.program_bytes, figure, f"{cost.wall_s:.0f} s"])
    print_table(["program", "bytes", "accuracy", "wall"], rows)
    print(
        "Against the float size:",
        judged((cured.program_bytes or 0) / int(str(rows[0][1])), _MOST_OF_FLOAT_SIZE),
    )
    print(f"Against {_MOST_SECONDS} s:", judged(second.wall_s / _MOST_SECONDS, 1))
    print(cured.cure and cured.cure.model_dump_json(include={"attempts", "unseen", "front"}))
