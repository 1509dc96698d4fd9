"""The time, memory and disk that a Llama of a phone's size takes, with random weights."""

import json
import multiprocessing
import shutil
from pathlib import Path

from benchmarks.generating import SMOL_LM
from benchmarks.measuring import judged, measure, measure_sweep, opgap_at, print_table

# Those of Llama 3.2, by billions of weights.
_SHAPES = {
    1.2: {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
    3.2: {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
}


def check_llama(billions: float, folder: Path, beside: str | None = None) -> None:
    """`beside` is a commit that has to take twice as long."""
    # Apart, or this process would keep the weights' memory.
    with multiprocessing.get_context("spawn").Pool(1) as apart:
        apart.apply(save_llama, (billions, folder / "llama"))
    (prompts := folder / "prompts.txt").write_text("Why is the sky blue?\n")
    cell = "--model", f"hf:{folder / 'llama'}", "--target", "xnnpack-8da4w"
    arguments = *cell, "--prompts", prompts, "--tokens", "8"
    store = folder / "store"
    cost, report = measure_sweep(*arguments, "--store", store)
    stored = sum(it.stat().st_size for it in store.rglob("*") if it.is_file())
    (made,) = report.cells
    # A worker that goes on to the next stage has its peak there.
    print_table(
        ["stage", "seconds", "largest process, MB"],
        ([it, f"{made.seconds[it]:.0f}", made.peak_mb.get(it, "")] for it in made.seconds),
    )
    print(f"{cost.wall_s:.0f} s, {cost.peak_mb} MB in all, and a store of {stored >> 20} MB.")
    if beside:
        shutil.rmtree(store)
        command = *opgap_at(beside, folder / beside), "run", *arguments, "--store", store, "--json"
        before = measure([command], statuses=(0, 1))
        (cell_before,) = json.loads(before.outputs[0])["cells"]
        print(f"{beside}: {before.wall_s:.0f} s, {before.peak_mb} MB, {cell_before['verdict']}.")
        print(f"Today: {made.verdict}. Wall against it:", judged(cost.wall_s / before.wall_s, 0.5))


def save_llama(billions: float, folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    common = {"vocab_size": 128256, "intermediate_size": 8192, "num_key_value_heads": 8}
    config = LlamaConfig.from_dict({**common, **_SHAPES[billions], "tie_word_embeddings": True})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL_LM).save_pretrained(folder)
