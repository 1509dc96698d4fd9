"""What an emulated core adds to a cell, and a language model on each core beside a plain script."""

import json
import os
import shlex
import sys
from pathlib import Path

import yaml

from benchmarks.measuring import HERE, OPGAP, judged, measure, measure_sweep, print_table
from benchmarks.on_arm_plainly import VARIABLE
from opgap.tasks.devices.emulator.device import Emulator

CORES = ("cortex-a53", "cortex-a76", "sme2")
_MOST_SECONDS, _TOKENS = 60, "16"
_RESNET = {"source": "timm:resnet18.a1_in1k"}
_PHOTO = str(HERE.parent / "configs/samples/photos/test/cat.jpg")
_SAVE_LLAMA = (
    "import pathlib, sys, tests.models.language as it; it.save_llama(pathlib.Path(sys.argv[1]))"
)


def add_a_core(folder: Path) -> None:
    """Each sweep starts from an empty store, so that a second lowering would show."""
    measure([[OPGAP, "setup", "arm"]])
    models, rows = [{**_RESNET, "inputs": _PHOTO}], []
    measure_sweep(
        _sweep(folder / "download", models, ["xnnpack-fp32"]), "--store", folder / "first"
    )
    for precision in ("fp32", "int8", "fp16"):
        first = f"xnnpack-{precision}"
        alone = _measured(folder / precision, models, [first])[0]
        for cpu in CORES:
            seconds, lowerings = _measured(
                folder / f"{precision}-{cpu}", models, [first, _on(cpu, precision)]
            )
            added = seconds - alone
            figures = f"{alone:.0f} s", f"{added:.0f} s", judged(added / _MOST_SECONDS, 1)
            rows.append([precision, cpu, lowerings, *figures])
    print_table(["precision", "core", "lowerings", "one cell", "added", "of 60 s"], rows)


def generate_on_cores(folder: Path) -> None:
    measure([[OPGAP, "setup", "arm"], [sys.executable, "-c", _SAVE_LLAMA, folder]])
    llama, prompts = folder / "llama", folder / "prompts.txt"
    models = [{"source": f"hf:{llama}", "generate": {"prompts": str(prompts), "tokens": _TOKENS}}]
    file = _sweep(folder / "sweep", models, [_on(it, "8da4w") for it in CORES])
    rows = []
    for cell in measure_sweep(file, "--store", folder / "store")[1].cells:
        assert cell.cpu and cell.generation  # noqa: PT018
        os.environ[VARIABLE] = shlex.join(Emulator(cell.cpu).python)
        script = [sys.executable, "-m", "benchmarks.generate_plainly", "8da4w"]
        said = measure([[*script, llama, prompts, _TOKENS]]).outputs[0]
        plain = json.loads(said.splitlines()[-1])
        del os.environ[VARIABLE]
        rows.append([cell.cpu, cell.verdict, f"{cell.generation.kl:.4g}", f"{plain['kl']:.4g}"])
    print_table(["core", "verdict", "KL", "the plain script's KL"], rows)


def _on(cpu: str, precision: str) -> dict[str, object]:
    return {"backend": "xnnpack", "precision": precision, "device": {"cpu": cpu}}


def _sweep(folder: Path, models: object, targets: object) -> Path:
    folder.mkdir()
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"models": models, "targets": targets}))
    return folder / "sweep.yaml"


def _measured(folder: Path, models: object, targets: object) -> tuple[float, int]:
    cost, report = measure_sweep(_sweep(folder, models, targets), "--store", folder / "store")
    return cost.wall_s, sum(cell.stages["lower"] == "ran" for cell in report.cells)
