"""The commands that have to feel instant, and one tensor out of a large run."""

import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import opgap
from benchmarks.measuring import HERE, OPGAP, Command, measure, measure_sweep, print_table

_REPEATS = 9
_SAMPLES = 210
_FETCHES = 30


def time_commands(folder: Path) -> None:
    store, typo = ("--store", folder / "store"), folder / "typo.yaml"
    measure_sweep(HERE / "comparison.yaml", "--model", "minilm", "--target", "xnnpack-int8", *store)
    typo.write_text("models: [timm:resnet18]\ntargets: [xnpack-fp32]\n")
    cell = "minilm/xnnpack-int8"
    commands: dict[str, Command] = {
        "--help": ["--help"],
        "run, on a file with a typo": ["run", typo, *store],
        "show": ["show", *store],
        "show CELL": ["show", cell, *store],
        "show CELL --handle 54": ["show", cell, "--handle", "54", *store],
        "show CELL --plan": ["show", cell, "--plan", *store],
    }
    print_table(
        ["opgap …", f"median of {_REPEATS}", "slowest", "imports torch"],
        [
            [name, *_time(arguments), _imports_torch(arguments)]
            for name, arguments in commands.items()
        ],
    )


def _time(arguments: Command) -> list[str]:
    status = 2 if "run" in arguments else 0
    times = [measure([[OPGAP, *arguments]], statuses=[status]).wall_s for _ in range(_REPEATS)]
    return [f"{seconds:.2f} s" for seconds in (statistics.median(times), max(times))]


def _imports_torch(arguments: Command) -> str:
    command = [sys.executable, "-X", "importtime", "-m", "opgap", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    return "yes" if any(line.split("|")[-1].strip() == "torch" for line in lines) else "no"


def time_one_tensor(folder: Path) -> None:
    samples = np.random.default_rng(0).standard_normal((_SAMPLES, 640, 64), np.float32)
    np.save(folder / "x.npy", samples)
    options = "--model", f"{HERE}/models.py:small_tensors", "--inputs", folder / "x.npy"
    (cell,) = measure_sweep(*options, "--store", folder / "store")[1].cells
    choose, times = random.Random(0).randrange, []
    for _ in range(_FETCHES):
        start = time.perf_counter()
        run = opgap.open_run(store=folder / "store")
        opened = time.perf_counter()
        run.tensor(cell.name, choose(cell.operators.total) + 1, sample=choose(_SAMPLES))
        times.append((opened - start, time.perf_counter() - opened))
    opening, fetching = ([1000 * seconds for seconds in part] for part in zip(*times, strict=True))
    print_table(
        ["device tensors", "`open_run`", f"`Run.tensor`, median of {_FETCHES}", "slowest"],
        [
            [
                f"{Path(str(cell.files.device)).stat().st_size / 2**30:.2f} GB",
                *(f"{statistics.median(part):.0f} ms" for part in (opening, fetching)),
                f"{max(fetching):.0f} ms",
            ]
        ],
    )
