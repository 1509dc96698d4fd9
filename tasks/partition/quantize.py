"""Post-training quantization, by ExecuTorch's plain recipe."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from opgap.tasks.backends.base import Backend
from opgap.tasks.cure.applying import quantizer_for
from opgap.tasks.export.eager import agrees, run_eager
from opgap.tasks.graphs.fusions import is_convolution
from opgap.tasks.graphs.operators import base_name, is_dequantize
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import export_again
from opgap.tasks.handles.recovery import Provenance


@dataclass(frozen=True)
class Converted:
    program: ExportedProgram
    is_rewritten: bool = False
    """The passes before quantization, such as folding, already changed the float results."""


def quantize(
    program: ExportedProgram,
    backend: Backend,
    calibration: Iterable[tuple[Any, ...]],
    example: tuple[Any, ...],
) -> Converted:
    module = program.module(check_guards=False)
    # Taken before the observers arrive, whose own buffers have to accumulate.
    initial = [(buffer, buffer.clone()) for buffer in module.buffers()]
    samples = iter(calibration)
    first = next(samples)
    expected = [value for _, value in run_eager(module, copy.deepcopy(first), {})]
    quantizer, provenance = quantizer_for(backend), Provenance(module, first)
    transform = quantizer.transform_for_annotation
    with patch.object(
        quantizer, "transform_for_annotation", lambda graph: provenance.restore(transform(graph))
    ):
        prepared = prepare_pt2e(module, quantizer)
    backend.adjust_observers(prepared)

    @torch.no_grad()
    def observe(inputs: tuple[Any, ...]) -> Any:
        outputs = copy.deepcopy(prepared(*inputs))
        for buffer, value in initial:
            buffer.copy_(value)
        return outputs

    pairs = zip(expected, observe(first), strict=True)
    is_rewritten = not all(agrees(*pair) for pair in pairs if isinstance(pair[0], torch.Tensor))
    for inputs in samples:
        observe(inputs)
    return Converted(export_again(convert_pt2e(prepared), program, example), is_rewritten)


def quantized_weight_share(program: Program) -> float | None:
    """By elements, of the weights of linear layers and convolutions."""
    weights = {
        weight
        for node in program.calls
        if base_name(node) == "linear" or is_convolution(node)
        if isinstance(weight := node.args[1], Node) and weight not in program.varying
    }
    sizes = {weight: weight.meta["val"].numel() for weight in weights}
    quantized = sum(size for weight, size in sizes.items() if is_dequantize(weight))
    return round(quantized / sum(sizes.values()), 4) if any(sizes.values()) else None
