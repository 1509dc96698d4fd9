"""Ten times the samples, calls, tokens, operators or cells, and an eighth of the taps' memory."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import yaml

import opgap
from benchmarks.generating import SMOL_LM
from benchmarks.measuring import HERE, ROUNDS, judged, measure_sweep, print_table, require_verdicts
from benchmarks.own_time import counting_seconds

_MODELS = HERE / "models.py"
_UNITS = {"wall": "s", "own": "s of CPU", "upstream": "s of CPU", "largest worker": "MB"}
# A limit that no int8 program meets, so that the search for culprits is measured too.
_FAILING_INT8 = {"backend": "xnnpack", "precision": "int8", "min_sqnr_db": 100}
_LINEAR = {"largest worker": 1.3, "wall": 11}
Sweep = dict[str, Any]


def scale_samples(folder: Path) -> None:
    def sweep(count: int) -> Sweep:
        images = np.random.default_rng(0).standard_normal((count, 3, 224, 224), np.float32)
        np.save(folder / f"{count}.npy", images)
        model = {"source": "timm:resnet18.a1_in1k", "inputs": f"{count}.npy"}
        return {"models": [model], "targets": ["xnnpack-fp32", _FAILING_INT8]}

    _compare(folder, "samples", 5, sweep, {"largest worker": 1.2, "wall": 11, "own": 11})


def scale_calls(folder: Path) -> None:
    def sweep(count: int) -> Sweep:
        model = {"source": f"{_MODELS}:recurrent", "calls": count}
        return {"models": [model], "targets": ["xnnpack-fp32", _FAILING_INT8]}

    _compare(folder, "calls", 50, sweep, _LINEAR, ROUNDS)


def scale_tokens(folder: Path) -> None:
    """SmolLM2's vocabulary and first layer, so that no lowering hides what grows."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL_LM, num_hidden_layers=1)
    # Every text runs to its full length.
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    for part in (model, AutoTokenizer.from_pretrained(SMOL_LM)):
        part.save_pretrained(folder / "model")
    (folder / "prompt.txt").write_text("How does a hash table work?\n")

    def sweep(count: int) -> Sweep:
        generate = {"prompts": "prompt.txt", "tokens": count}
        source = f"hf:{folder / 'model'}"
        return {"models": [{"source": source, "generate": generate}], "targets": ["xnnpack-8da4w"]}

    _compare(folder, "tokens", 32, sweep, _LINEAR, ROUNDS)


def scale_labelled_samples(folder: Path) -> None:
    def sweep(count: int) -> Sweep:
        random = np.random.default_rng(0)
        images = random.standard_normal((count, 3, 96, 96), np.float32)
        np.savez(folder / f"{count}.npz", input=images, label=random.integers(10, size=count))
        metrics = {"accuracy": {"max_drop": 0.01}}
        model = {"source": f"{_MODELS}:classifier", "inputs": f"{count}.npz", "metrics": metrics}
        return {"models": [model], "targets": ["xnnpack-fp32", "xnnpack-int8"]}

    _compare(folder, "labelled samples", 200, sweep, _LINEAR, ROUNDS)


def scale_operators(folder: Path) -> None:
    def sweep(count: int) -> Sweep:
        targets = ["xnnpack-fp32", _FAILING_INT8]
        return {"models": [f"{_MODELS}:operators_{count}"], "targets": targets}

    _compare(folder, "operators", 100, sweep, {"own": 12})


def scale_cells(folder: Path) -> None:
    """They share one program, so that no lowering hides the flow's own work."""

    def sweep(count: int) -> Sweep:
        targets = [{"name": f"target {number}", "backend": "portable"} for number in range(count)]
        return {"models": [f"{_MODELS}:tiny"], "targets": targets}

    _compare(folder, "cells", 30, sweep, {"own": 12})


def shrink_tap_budget(folder: Path) -> None:
    def row(megabytes: int) -> list[object]:
        sweep = {"models": [f"{_MODELS}:large_tensors"], "targets": ["xnnpack-fp32"]}
        file = folder / f"{megabytes}.yaml"
        file.write_text(yaml.safe_dump({**sweep, "tap_memory_mb": megabytes}))
        cost, report = measure_sweep(file, "--store", folder / f"store {megabytes}")
        (cell,) = report.cells
        peaks = (f"{peak} MB" for peak in (cell.peak_mb["execute"], max(cell.peak_mb.values())))
        return [megabytes, cell.tap_passes, cell.operators.measured, *peaks, f"{cost.wall_s:.0f} s"]

    headings = "`tap_memory_mb`", "passes", "measured", "peak at execute", "largest worker", "wall"
    print_table(headings, [row(1024), row(128)])


def _compare(
    folder: Path,
    what: str,
    count: int,
    sweep: Callable[[int], Sweep],
    targets: dict[str, float],
    rounds: int = 1,
) -> None:
    """With a server and workers that are up already, whose start would hide the growth."""
    from opgap.flows.prefect.server import prefect_server

    with prefect_server():
        opgap.run_sweep(models=f"{_MODELS}:tiny", store=folder / "warm-up")
        sweeps = [sweep(count), sweep(10 * count)]
        runs = [[_run(folder, it) for it in sweeps] for _ in range(rounds)]
    few, many = (
        {name: median(run[name] for run in each) for name in _UNITS}
        for each in zip(*runs, strict=True)
    )
    print_table(
        ["", f"{count} {what}", f"{10 * count} {what}", "growth"], _rows(few, many, targets)
    )


def _rows(
    few: dict[str, float], many: dict[str, float], targets: dict[str, float]
) -> Iterator[Sequence[str]]:
    for name, unit in _UNITS.items():
        ratio = many[name] / few[name]
        growth = judged(ratio, targets[name]) if name in targets else f"{ratio:.2f} ×"
        yield name, f"{few[name]:.1f} {unit}", f"{many[name]:.1f} {unit}", growth


def _run(folder: Path, sweep: Sweep) -> dict[str, float]:
    file = folder / "sweep.yaml"
    file.write_text(yaml.safe_dump(sweep))
    start = time.perf_counter()
    with TemporaryDirectory(dir=folder) as store, counting_seconds(folder / "ledger") as seconds:
        report = opgap.run_sweep(file, store=store).report
        wall_s = time.perf_counter() - start
    require_verdicts(report)
    peak_mb = max(peak for cell in report.cells for peak in cell.peak_mb.values())
    return {"wall": wall_s, "largest worker": peak_mb, **seconds}
