"""`opgap fix` beside torchao's stock recipes, llama.cpp and NNCF: size, quality and time."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from benchmarks.generating import SMOL_LM
from benchmarks.measuring import HERE, OPGAP, Cost, judged, measure, measure_sweep, print_table
from opgap.artifacts.report.schema import CellReport, Report
from opgap.artifacts.report.wording import decibels

_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_BEST_RECIPE, _MOST_TIMES_THE_RECIPE = "8da8w+embedding", 1.5
_MOST_SECONDS = {"language": 900, "pictures": 600}
_PICTURE_CELLS = (
    ("mobilenetv3_small_100", "xnnpack-int8"),
    ("mobilenetv3_small_100", "qnn-8a8w"),
    ("mobilenetv2_100.ra_in1k", "ethosu-int8"),
)


def cure_classifier(folder: Path) -> None:
    if not (table := os.environ.get("SST2")):
        print("Not run. Set SST2 to a TSV file with the columns sentence and label, as in GLUE.")
        return
    rows: list[list[object]] = []
    costs = {}
    for recipe in ("float", "8da8w", _BEST_RECIPE, "8da4w"):
        cost = costs[recipe] = measure(
            [[sys.executable, HERE / "stock_recipes.py", recipe, _MODEL, table]]
        )
        found = json.loads(cost.outputs[0].splitlines()[-1])
        rows.append([recipe, found["bytes"], f"{found['accuracy']:.4f}", f"{cost.wall_s:.0f} s"])
    model = {"source": f"hf:{_MODEL}", "inputs": table, "metrics": {"accuracy": {"max_drop": 0.01}}}
    (folder / "sweep.yaml").write_text(
        yaml.safe_dump({"models": [model], "targets": "xnnpack-int8"})
    )
    store = "--store", folder / "store"
    first, gap = measure_sweep(folder / "sweep.yaml", *store)
    second, cured = _fix(folder)
    for name, cost, cell in (("opgap run", first, gap.cells[0]), ("opgap fix", second, cured)):
        figure = f"{cell.metrics[0].device:.4f} (float: {cell.metrics[0].reference:.4f})"
        rows.append([f"{name}: {cell.verdict}", cell.program_bytes, figure, f"{cost.wall_s:.0f} s"])
    print_table(["program", "bytes", "accuracy", "wall"], rows)
    ratio = second.wall_s / costs[_BEST_RECIPE].wall_s
    print("Against the best recipe's time:", judged(ratio, _MOST_TIMES_THE_RECIPE))


def cure_language_model(folder: Path) -> None:
    if not (shutil.which("llama-quantize") and find_spec("gguf")):
        print("Not run. It needs llama.cpp's tools on PATH, and the package gguf.")
        return
    cell = "--model", f"hf:{SMOL_LM}", "--target", "xnnpack-8da4w"
    prompts = HERE.parent / "examples/prompts.txt"
    measure_sweep(*cell, "--prompts", prompts, "--store", folder / "store")
    cost, cured = _fix(folder, "--max-size", "110MB")
    script = sys.executable, "-m", "benchmarks.beside_llama_cpp", SMOL_LM, folder
    found = json.loads(measure([[*script, str(cured.files.program)]]).outputs[0].splitlines()[-1])
    rows = (
        [Path(name).name, f"{size / 1e6:.1f}", f"{kl:.3f}"] for name, (size, kl) in found.items()
    )
    print_table(["weights", "MB", "KL"], rows)
    print(f"{cost.wall_s:.0f} s:", judged(cost.wall_s / _MOST_SECONDS["language"], 1))


def cure_convolutions(folder: Path) -> None:
    if not (photos := os.environ.get("PHOTOS")):
        print("Not run. Set PHOTOS to a folder with the folders calibration and test.")
        return
    folders, rows = (f"{photos}/calibration", f"{photos}/test"), []
    for name, target in _PICTURE_CELLS:
        cell = "--model", f"timm:{name}", "--target", target, "--calibration", folders[0]
        (own := folder / target).mkdir()
        measure_sweep(*cell, "--inputs", folders[1], "--store", own / "store")
        cost, cured = _fix(own)
        assert cured.cure is not None
        levels = (cured.cure.before.sqnr_db, cured.sqnr_db, cured.cure.unseen_sqnr_db)
        time = judged(cost.wall_s / _MOST_SECONDS["pictures"], 1)
        rows.append([name, target, *map(decibels, levels), " ".join(cured.cure.changes), time])
    print_table(["model", "target", "before", "after", "unseen", "changes", "of 600 s"], rows)
    peer = measure([[sys.executable, "-m", "benchmarks.with_nncf", _PICTURE_CELLS[0][0], *folders]])
    print("NNCF on MobileNetV3, in dB:", peer.outputs[0].splitlines()[-1])


def _fix(folder: Path, *options: str) -> tuple[Cost, CellReport]:
    command = OPGAP, "fix", "--store", folder / "store", "--output", folder / "fix", "--json"
    cost = measure([[*command, *options]], statuses=(0, 1))
    return cost, Report.model_validate_json(cost.outputs[0]).cells[0]
