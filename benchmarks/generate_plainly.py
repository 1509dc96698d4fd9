"""python -m benchmarks.generate_plainly fp32|8da4w|layers MODEL PROMPTS TOKENS

What a user would write to check a language model without opgap. It prints its figures as JSON.
"""

import copy
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from benchmarks.on_arm_plainly import VARIABLE, load_on_arm

FOUR_BITS = Int8DynamicActivationIntxWeightConfig(vars(torch)["int4"], PerGroup(32))


def kl(right: torch.Tensor, wrong: torch.Tensor) -> float:
    ours, theirs = right.double().log_softmax(-1), wrong.double().log_softmax(-1)
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


def load(content: bytes) -> Any:
    return Runtime.get().load_program(content).load_method("forward").execute


def on_xnnpack(model: Any, prompts: list[Any], answers: list[Any], tokens: int) -> Iterator[Any]:
    """The logits of each token, with the float model's tokens as inputs."""
    longest = max(prompts, key=torch.numel)
    model.generation_config.update(use_cache=True, cache_implementation="static")
    length = torch.export.Dim("length", min=1, max=longest.shape[1])
    program = torch.export.export(
        TorchExportableModuleWithStaticCache(model, 1, longest.shape[1] + tokens),
        (),
        {"input_ids": longest, "cache_position": torch.arange(longest.shape[1])},
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=True,
    )
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    content = lowered.to_executorch().buffer
    for prompt, answer in zip(prompts, answers, strict=True):
        execute, done = (load_on_arm if VARIABLE in os.environ else load)(content), 0
        for end in range(prompt.shape[1], answer.shape[1]):
            yield execute([answer[:, done:end].clone(), torch.arange(done, end)])[0][0, -1]
            done = end


@torch.no_grad()
def main(what: str, name: str, file: str, tokens: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    chats = ([{"role": "user", "content": line}] for line in Path(file).read_text().splitlines())
    options = {"add_generation_prompt": True, "return_tensors": "pt"}
    prompts = [tokenizer.apply_chat_template(chat, **options)["input_ids"] for chat in chats]
    answers = [model.generate(it, do_sample=False, max_new_tokens=int(tokens)) for it in prompts]
    pairs = [*zip(prompts, answers, strict=True)]

    def logits() -> torch.Tensor:
        return torch.cat([model(ids).logits[0, given.shape[1] - 1 : -1] for given, ids in pairs])

    right = logits()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    if what == "layers":
        harms = {}
        for path in (*(f"model.layers.{it}" for it in range(len(model.model.layers))), "lm_head"):
            original = model.get_submodule(path)
            model.set_submodule(path, copy.deepcopy(original))
            quantize_(model.get_submodule(path), FOUR_BITS)
            harms[path] = kl(right, logits())
            model.set_submodule(path, original)
        print(json.dumps(harms))
        return
    if what == "8da4w":
        quantize_(model, FOUR_BITS)
    wrong = torch.stack([*on_xnnpack(model, prompts, answers, int(tokens))])
    texts = [tokenizer.decode(ids[0, it.shape[1] :], skip_special_tokens=True) for it, ids in pairs]
    agreement = float((right.argmax(-1) == wrong.argmax(-1)).double().mean())
    print(json.dumps({"top1_agreement": agreement, "kl": kl(right, wrong), "texts": texts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
