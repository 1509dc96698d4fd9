"""The real XNNPACK backend, with a fault planted in a Llama just before it is lowered."""

from typing import Literal

import torch

from opgap.tasks.backends.xnnpack.adapter import Xnnpack
from opgap.tasks.backends.xnnpack.target import XnnpackTarget
from opgap.tasks.graphs.operators import module_path

aten = torch.ops.aten
WRONG_FROM = 16


class PlantedLlamaTarget(XnnpackTarget):
    adapter = "tests.planted_llama:PlantedLlama"

    fault: Literal["late", "rotary", "saturating"]


class PlantedLlama(Xnnpack):
    def to_edge(self, program, partitioner):
        plant(program.graph, self.target.fault)
        program.graph_module.recompile()
        return super().to_edge(program, partitioner)


def plant(graph, fault):
    def first(name, module):
        named = (node for node in graph.nodes if node.op == "call_function")
        return next(
            node
            for node in named
            if f".{name}." in str(node.target) and module in module_path(node)
        )

    def call(operator, *arguments):
        node = graph.call_function(operator, arguments)
        node.meta["val"] = operator(*torch.fx.map_arg(arguments, lambda it: it.meta["val"]))
        return node

    if fault == "rotary":
        node, positions = first("cos", "rotary"), graph.find_nodes(op="placeholder")[-1]
        with graph.inserting_before(node):
            is_late = call(aten.ge.Scalar, call(aten.unsqueeze.default, positions, 1), WRONG_FROM)
            node.update_arg(
                0,
                call(
                    aten.where.self, is_late, call(aten.mul.Scalar, node.args[0], 0.5), node.args[0]
                ),
            )
        return
    node = first("index_copy", "layers.1" if fault == "late" else "layers.0")
    with graph.inserting_before(node):
        if fault == "late":
            node.update_arg(2, call(aten.add.Scalar, node.args[2], 1))
        else:
            steps = call(aten.round.default, call(aten.mul.Scalar, node.args[3], 256.0))
            held = call(aten.clamp.default, steps, -128, 127)
            node.update_arg(3, call(aten.mul.Scalar, held, 1 / 256))
