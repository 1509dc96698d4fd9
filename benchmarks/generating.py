"""A language model's cell against a plain script: figures, time and memory."""

import json
import sys
from pathlib import Path

from scipy.stats import spearmanr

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
from opgap.artifacts.report.calls import Generation

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS, _TOKENS = HERE.parent / "examples/prompts.txt", "32"
_MOST_TIMES_THE_SCRIPT, _MOST_MB = 0.7, 8192
_WORST_LAYERS = 5
_DOWNLOAD = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained('{SMOL_LM}')"


def generate_in_four_bits(folder: Path) -> None:
    _compare(folder, "8da4w", ROUNDS)


def generate_in_float(folder: Path) -> None:
    _compare(folder, "fp32", 1)


def rank_layers(folder: Path) -> None:
    found = _with_opgap("8da4w", folder)[1]
    print_rankings(found, json.loads(_plainly("layers").outputs[0].splitlines()[-1]))


def _compare(folder: Path, precision: str, rounds: int) -> None:
    # So that no timed run pays for the download.
    measure([[sys.executable, "-c", _DOWNLOAD]])
    costs = []
    for number in range(rounds):
        script, (cost, found) = _plainly(precision), _with_opgap(precision, folder / str(number))
        costs.append((script, cost))
        print(f"Round {number + 1}: {script.wall_s:.0f} s and {cost.wall_s:.0f} s", file=sys.stderr)
    script, cost = map(median_of, zip(*costs, strict=True))
    plain = json.loads(script.outputs[0].splitlines()[-1])

    def row(name: str, agreement: float | None, kl: float | None, own: Cost) -> list[object]:
        figures = f"{agreement:.3f}", f"{kl:.3g}"
        return [name, *figures, own.wall_text, f"{own.cpu_s:.0f} s", f"{own.peak_mb} MB"]

    print_table(
        ["run", "top-1 agreement", "KL", "wall", "CPU", "peak, all processes"],
        [
            row(f"{precision}, the script", plain["top1_agreement"], plain["kl"], script),
            row(f"{precision}, opgap", found.top1_agreement, found.kl, cost),
        ],
    )
    print("Wall against the script:", judged(cost.wall_s / script.wall_s, _MOST_TIMES_THE_SCRIPT))
    print(f"Memory against {_MOST_MB} MB:", judged(cost.peak_mb / _MOST_MB, 1))
    print("The device's texts are transformers':", [*found.device_text] == plain["texts"])
    print(f"Layers measured: {len(found.layers)}")


def _with_opgap(precision: str, store: Path) -> tuple[Cost, Generation]:
    cell = "--model", f"hf:{SMOL_LM}", "--target", f"xnnpack-{precision}"
    cost, report = measure_sweep(
        *cell, "--prompts", _PROMPTS, "--tokens", _TOKENS, "--store", store
    )
    assert report.cells[0].generation is not None
    return cost, report.cells[0].generation


def print_rankings(found: Generation, plain: dict[str, float]) -> None:
    ours = {layer.name.removeprefix("model."): layer.harm_kl for layer in found.layers}
    correlation = spearmanr([ours[name] for name in plain], [*plain.values()]).statistic
    worst = sorted(plain, key=plain.__getitem__, reverse=True)[:_WORST_LAYERS]
    print_table(
        ["opgap's worst layers", "each quantized alone, on all texts"],
        zip(ours, worst, strict=False),
    )
    print(f"Rank correlation over {len(plain)} layers: {correlation:.2f}")


def _plainly(what: str) -> Cost:
    script = sys.executable, "-m", "benchmarks.generate_plainly"
    return measure([[*script, what, SMOL_LM, _PROMPTS, _TOKENS]])
