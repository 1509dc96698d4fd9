"""The real backends, with a wrong operator put into the program just before it is lowered."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from torch.export import ExportedProgram
from torch.fx import Node

from benchmarks.faults.graphs import build, in_parts, with_example
from opgap.configs.precisions import FP32
from opgap.tasks.backends.lowering import Lowering
from opgap.tasks.backends.xnnpack.adapter import Xnnpack
from opgap.tasks.backends.xnnpack.target import XnnpackTarget
from opgap.tasks.graphs.fusions import CLAMPS, is_convolution
from opgap.tasks.graphs.operators import base_name, is_compute, is_quantize, module_path

aten = torch.ops.aten
FAULTS: dict[str, tuple[Callable[..., torch.Tensor], Any]] = {
    "1% too large": (aten.mul.Scalar, 1.01),
    "halved": (aten.mul.Scalar, 0.5),
    "negated": (aten.mul.Scalar, -1.0),
    "shifted": (aten.add.Scalar, 0.3),
    "mirrored": (aten.flip.default, [-1]),
    "clipped": (aten.clamp_max.default, 0.1),
}
Plant = tuple[str, str]
"""A layer, and its fault."""


def choose_plant(seed: int, below_db: float) -> Plant | None:
    """One that takes the outputs of eager PyTorch below a level, if there is any.

    Where it can, it takes one that the example does not show.
    """
    (graph, inputs), draw = build(seed), random.Random(f"plant {seed}")
    plants = [(name, fault) for name, _ in graph.named_children() for fault in FAULTS]

    def level_db(plant: Plant, given: tuple[torch.Tensor]) -> float:
        (function, argument), right = FAULTS[plant[1]], in_parts(seed, graph(*given))
        layer = graph.get_submodule(plant[0])
        with layer.register_forward_hook(lambda _, __, output: function(output, argument)):
            return least_sqnr_db(right, in_parts(seed, graph(*given)))

    harmful = [it for it in draw.sample(plants, len(plants)) if level_db(it, inputs) < below_db]
    example = with_example(seed)[1]
    return min(harmful, key=lambda it: level_db(it, example) < FP32.limit_db, default=None)


def least_sqnr_db(right: list[torch.Tensor], wrong: list[torch.Tensor]) -> float:
    pairs = ((a.detach().double(), b.detach().double()) for a, b in zip(right, wrong, strict=True))
    ratios = ((a.norm() + 1e-30) / ((a - b).norm() + 1e-40) for a, b in pairs)
    return min(float(20 * it.log10()) for it in ratios)


class PlantedTarget(XnnpackTarget):
    adapter = "benchmarks.faults.planting:Planted"

    plants: dict[str, str] = Field(default={})


class PlantedOnCpuTarget(PlantedTarget):
    """XNNPACK's quantizer with no delegate, which is how int8 reaches the portable kernels."""

    adapter = "benchmarks.faults.planting:PlantedOnCpu"
    partitioner_class = delegate_id = ""


class Planted(Xnnpack):
    target: PlantedTarget

    def to_edge(self, program: ExportedProgram, partitioner: Any) -> Any:
        calls = (it for it in program.graph.nodes if it.op == "call_function" and is_compute(it))
        for layer, node in {module_path(it): it for it in calls}.items():
            if layer in self.target.plants:
                _plant(program, _end_of_kernel(node), self.target.plants[layer])
        program.graph_module.recompile()
        return super().to_edge(program, partitioner)


class PlantedOnCpu(Planted):
    def lowering(self) -> Lowering:
        return replace(super().lowering(), partitioner=None)


def _end_of_kernel(node: Node) -> Node:
    """A quantized kernel ends with its quantize, and may have an activation before that."""
    readers = [*node.users]
    can_fuse = is_convolution(node) or base_name(node) in ("linear", "add", "mul")
    if can_fuse and len(readers) == 1 and base_name(readers[0]) in CLAMPS:
        is_fused = all(map(is_quantize, readers[0].users))
        readers = [*readers[0].users] if is_fused else readers
    return readers[0] if len(readers) == 1 and is_quantize(readers[0]) else node


def _plant(program: ExportedProgram, node: Node, fault: str) -> None:
    graph, readers, (function, argument) = program.graph, [*node.users], FAULTS[fault]
    steps: list[tuple[Any, tuple[Any, ...]]] = [(function, (argument,))]
    if is_quantize(node):
        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
        steps = [(dequantize, node.args[1:]), *steps, (node.target, node.args[1:])]
    last = node
    for target, rest in steps:
        with graph.inserting_after(last):
            value, last = (
                target(last.meta["val"], *rest),
                graph.call_function(target, (last, *rest)),
            )
        last.meta["val"] = value
    for reader in readers:
        reader.replace_input_with(node, last)
    program.graph_signature.replace_all_uses(node.name, last.name)
