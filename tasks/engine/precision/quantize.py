"""Post-training quantization, by the backend's own steps."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.handles.recovery import Provenance
from opgap.tasks.engine.precision.overrides import quantizer_for
from opgap.tasks.engine.tracing.eager import agrees, run_eager
from opgap.tasks.graphs.fusions import is_convolution
from opgap.tasks.graphs.operators import base_name, is_dequantize
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import Sample
from opgap.tasks.graphs.saving import export_again


@dataclass(frozen=True)
class Converted:
    program: ExportedProgram
    is_rewritten: bool = False
    """The passes before quantization, such as folding, already changed the float results."""


def quantize(
    program: ExportedProgram,
    backend: Backend,
    calibration: Iterable[Sample],
    example: tuple[Any, ...],
) -> Converted:
    module = program.module(check_guards=False)
    # Taken before the observers arrive, whose own buffers have to accumulate.
    initial = [(buffer, buffer.clone()) for buffer in module.buffers()]
    samples = iter(calibration)
    first = next(samples)
    expected = [value for _, value in run_eager(module, copy.deepcopy(first[0].inputs), {})]
    quantizer, provenance = quantizer_for(backend), Provenance(module, first[0].inputs)
    transform = quantizer.transform_for_annotation
    with patch.object(
        quantizer, "transform_for_annotation", lambda graph: provenance.restore(transform(graph))
    ):
        prepared = backend.run_step("prepare", module, quantizer)

    @torch.no_grad()
    def observe(sample: Sample) -> list[Any]:
        outputs = [copy.deepcopy(prepared(*call.inputs)) for call in sample]
        for buffer, value in initial:
            buffer.copy_(value)
        return outputs

    pairs = zip(expected, observe(first)[0], strict=True)
    is_rewritten = not all(agrees(*pair) for pair in pairs if isinstance(pair[0], torch.Tensor))
    for sample in samples:
        observe(sample)
    return Converted(
        export_again(backend.run_step("convert", prepared), program, example), is_rewritten
    )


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
