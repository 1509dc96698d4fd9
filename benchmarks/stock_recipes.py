"""python stock_recipes.py float|8da8w|8da4w|8da8w+embedding MODEL TABLE

A classifier with one of torchao's stock recipes on XNNPACK, without opgap. It prints JSON.
"""

import csv
import json
import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao import quantization as ao
from transformers import AutoModelForSequenceClassification, AutoTokenizer

RECIPES = {"8da8w": (torch.int8, ao.PerAxis(0)), "8da4w": (vars(torch)["int4"], ao.PerGroup(32))}


@torch.no_grad()
def main(recipe: str, name: str, table: str) -> None:
    with Path(table).open(encoding="utf-8") as file:
        rows = [*csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    texts, size = [row["sentence"] for row in rows], sum(it.nbytes for it in model.parameters())
    if recipe == "float":
        logits = [model(**tokenizer(it, return_tensors="pt")).logits for it in texts]
    else:
        import executorch.kernels.quantized  # noqa: F401

        linear, _, embedding = recipe.partition("+")
        ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(*RECIPES[linear]))
        if embedding:
            # ExecuTorch fuses no embedding with a padding index, which only matters in training.
            model.get_input_embeddings().padding_idx = None
            config = ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
            ao.quantize_(model, config, lambda it, _: isinstance(it, torch.nn.Embedding))
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        columns = (tokens[it].split(1) for it in ("input_ids", "attention_mask"))
        samples = [tuple(it.clone() for it in pair) for pair in zip(*columns, strict=True)]
        program = torch.export.export(model, samples[0])
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        fusing = ExecutorchBackendConfig(do_quant_fusion_and_const_prop=bool(embedding))
        content = edge.to_executorch(fusing).buffer
        method, size = Runtime.get().load_program(content).load_method("forward"), len(content)
        logits = [method.execute(it)[0].clone() for it in samples]
    labels = torch.tensor([int(row["label"]) for row in rows])
    accuracy = float((torch.cat(logits).argmax(1) == labels).double().mean())
    print(json.dumps({"accuracy": accuracy, "bytes": size}))


if __name__ == "__main__":
    main(*sys.argv[1:])
