"""A language model's cell against a plain script: figures, time and memory."""

import json
import sys
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

from benchmarks.measuring import HERE, Cost, judged, measure, measure_sweep, print_table
from opgap.artifacts.report.calls import Generation

_MODEL, _PROMPTS, _TOKENS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    HERE.parent / "examples/prompts.txt",
    "32",
)
_MOST_TIMES_THE_SCRIPT, _MOST_MB = 3.0, 8192
_WORST_LAYERS = 5


def check_generation(folder: Path) -> None:
    # First, so that no timed run pays for the download.
    _, harms = _plainly("layers")
    rows = []
    for precision in ("fp32", "8da4w"):
        alone, plain = _plainly(precision)
        options = "--prompts", _PROMPTS, "--tokens", _TOKENS, "--store", folder / precision
        cost, report = measure_sweep(
            "--model", f"hf:{_MODEL}", "--target", f"xnnpack-{precision}", *options
        )
        found = report.cells[0].generation
        assert found is not None
        ratio = judged(cost.wall_s / alone.wall_s, _MOST_TIMES_THE_SCRIPT)
        rows += [
            [
                f"{precision}, plain",
                f"{plain['top1_agreement']:.3f}",
                f"{plain['kl']:.3g}",
                "",
                f"{alone.wall_s:.0f} s",
                alone.peak_mb,
            ],
            [
                f"{precision}, opgap",
                f"{found.top1_agreement:.3f}",
                f"{found.kl:.3g}",
                [*found.device_text] == plain["texts"],
                f"{cost.wall_s:.0f} s, {ratio}",
                f"{cost.peak_mb} ({'met' if cost.peak_mb <= _MOST_MB else 'MISSED'})",
            ],
        ]
    print_table(["run", "top-1 agreement", "KL", "transformers' texts", "wall", "peak MB"], rows)
    assert found is not None
    print_rankings(found, harms)


def print_rankings(found: Generation, plain: dict[str, float]) -> None:
    ours = {layer.name.removeprefix("model."): layer.harm_kl for layer in found.layers}
    correlation = spearmanr([ours[name] for name in plain], [*plain.values()]).statistic
    worst = sorted(plain, key=plain.__getitem__, reverse=True)[:_WORST_LAYERS]
    print_table(
        ["opgap's worst layers", "each quantized alone, on all texts"],
        zip(ours, worst, strict=False),
    )
    print(f"Rank correlation over {len(plain)} layers: {correlation:.2f}")


def _plainly(what: str) -> tuple[Cost, Any]:
    cost = measure(
        [[sys.executable, HERE / "generate_plainly.py", what, _MODEL, _PROMPTS, _TOKENS]]
    )
    return cost, json.loads(cost.outputs[0].splitlines()[-1])
