"""Gives a device small programs whose answers PyTorch knows, one for each kind of kernel."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from opgap.configs.backends import target_of
from opgap.tasks.backends.base import load_backend
from opgap.tasks.devices.base import Device
from opgap.tasks.engine.quantize.quantize import quantize
from opgap.tasks.graphs.gaps import measure

# Each with the least SQNR against the same program in PyTorch. Right kernels are far above it.
_KINDS: dict[str, tuple[dict[str, str], float]] = {
    "fp32": ({"precision": "fp32"}, 110.0),
    "fp16": ({"precision": "fp16"}, 45.0),
    "int8": ({"precision": "int8"}, 35.0),
    "dynamic": ({"precision": "int8", "activations": "dynamic"}, 35.0),
    "8da4w": ({"precision": "8da4w"}, 35.0),
}


class Question(NamedTuple):
    inputs: tuple[torch.Tensor, ...]
    answers: Any
    least_db: float


class _Layers(nn.Module):
    """Odd sizes reach the kernels' edges. One row and many rows have kernels of their own."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution, self.depthwise = nn.Conv2d(9, 37, 3), nn.Conv2d(9, 9, 3, groups=9)
        self.of_many, self.of_one = nn.Linear(96, 71), nn.Linear(96, 71)

    def forward(self, image: torch.Tensor, rows: torch.Tensor, row: torch.Tensor) -> Any:
        return self.convolution(image), self.depthwise(image), self.of_many(rows), self.of_one(row)


def write_questions(file: Path) -> dict[str, Question]:
    """One program, with a method for each."""
    programs, questions = {}, {}
    for name, (options, least_db) in _KINDS.items():
        torch.manual_seed(0)
        backend = load_backend(target := target_of("xnnpack", **options))
        dtype = getattr(torch, target.numerics.dtype)
        inputs = tuple(torch.randn(it, dtype=dtype) for it in ((1, 9, 9, 8), (35, 96), (1, 96)))
        program = torch.export.export(_Layers().eval().to(dtype), inputs)
        programs[name] = quantize(program, backend, inputs) if target.is_quantized else program
        with torch.no_grad():
            questions[name] = Question(inputs, programs[name].module()(*inputs), least_db)
    assert backend.steps.partitioner is not None
    edge = to_edge_transform_and_lower(programs, partitioner=[backend.steps.partitioner(program)])
    file.write_bytes(edge.to_executorch().buffer)
    return questions


def first_mistake(device: Device, file: Path, questions: Mapping[str, Question]) -> str | None:
    session = device.open(file)
    for name, (inputs, answers, least_db) in questions.items():
        for right, given in zip(answers, session.call(name, inputs).outputs, strict=True):
            if problem := measure(right, given).problem(least_db):
                return f"a known answer in {name} came out wrong ({problem})."
    return None
