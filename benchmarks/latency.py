"""The latencies of a sweep, beside those of a plain script on an idle machine."""

import sys
from pathlib import Path
from statistics import median

import yaml

import opgap
from benchmarks.measuring import HERE, ROUNDS, measure, measure_sweep, print_table
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import TimeRow

_PLAIN = """\
import statistics, sys, time, torch
from executorch.runtime import Runtime
import executorch.kernels.quantized
method = Runtime.get().load_program(sys.argv[1]).load_method("forward")
inputs = [torch.load(sys.argv[2])]
times = []
for _ in range(120):
    start = time.perf_counter()
    method.execute(inputs)
    times.append(time.perf_counter() - start)
print(1000 * statistics.median(times[20:]))
"""
_MOST_FROM_PLAIN, _MOST_FROM_LATENCY = 0.25, 0.15


def compare_latencies(folder: Path) -> None:
    import torch

    models = ["timm:mobilenetv3_large_100", f"{HERE / 'models.py'}:with_group_norm"]
    targets = ["xnnpack-fp32", "xnnpack-fp16", "xnnpack-int8"]
    file, store, rows = folder / "sweep.yaml", folder / "store", []
    file.write_text(yaml.safe_dump({"models": models, "targets": targets, "taps": "failing"}))
    measure_sweep(file, "--store", store)
    for cell in opgap.open_run(store=store).cells:
        side = 96 if cell.model == "with_group_norm" else 224
        dtype = torch.half if cell.target.endswith("fp16") else torch.float
        torch.save(torch.randn(1, 3, side, side, dtype=dtype), folder / "input.pt")
        command = sys.executable, "-c", _PLAIN, str(cell.files.program), folder / "input.pt"
        each = [float(it.split()[-1]) for it in measure([command] * ROUNDS).outputs]
        plain, latency = median(each), cell.latency_ms or 0
        times = read_rows(Path(str(cell.files.times)), TimeRow)
        parts = sum(row.ms for row in times if row.kind in ("partition", "operator"))
        rows.append(
            [
                cell.name,
                f"{plain:.2f} ms ({min(each):.2f} to {max(each):.2f})",
                _beside(latency, plain, _MOST_FROM_PLAIN),
                _beside(parts, latency, _MOST_FROM_LATENCY),
            ]
        )
    print_table(["cell", "plain script", "opgap", "its partitions and CPU operators"], rows)


def _beside(value: float, other: float, most: float) -> str:
    off = value / other - 1
    return f"{value:.2f} ms ({off:+.0%}{'' if abs(off) <= most else ', MISSED'})"
