"""Makes a program return more of its nodes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node

from opgap.tasks.graphs.operators import subgraphs
from opgap.tasks.graphs.program import Program, results_of
from opgap.tasks.graphs.saving import flatten_signature


def add_outputs(program: Program, nodes: Sequence[Node]) -> list[int]:
    """Changes the program in place. Returns each node's position among the user outputs."""
    exported = program.exported
    returned = program.returned()
    positions = {value: index for index, value in enumerate(returned) if isinstance(value, Node)}
    added: list[Node] = []
    for node in nodes:
        if node not in positions:
            positions[node] = len(returned) + len(added)
            added.append(_hoist(program, node))
    _append_results(exported.graph, added)
    exported.graph_signature.output_specs.extend(
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in added
    )
    for module in exported.graph_module.modules():
        if isinstance(module, GraphModule):
            module.recompile()
    flatten_signature(exported)
    return [positions[node] for node in nodes]


def as_int32(node: Node) -> Node:
    with node.graph.inserting_after(node):
        cast = node.graph.call_function(
            torch.ops.aten._to_copy.default, (node,), {"dtype": torch.int32}
        )
    cast.meta["val"] = node.meta["val"].to(torch.int32)
    return cast


def output_positions(program: Program) -> tuple[int, ...]:
    """Where the outputs that the program computes are, counted back from its last output."""
    returned = program.returned()
    return tuple(i - len(returned) for i, value in enumerate(returned) if isinstance(value, Node))


def _hoist(program: Program, node: Node) -> Node:
    """Brings a value out of the conds around it. The branch that lacks it returns zeros."""
    place = program.branch_of.get(node)
    while place:
        cond, truth = place
        value = node.meta["val"].contiguous()
        for is_true, branch in zip((True, False), subgraphs(cond), strict=True):
            with branch.graph.inserting_before(branch.graph.output_node()):
                if is_true == truth:
                    # A cond's outputs may not alias each other, and must agree in layout.
                    options: dict[str, Any] = {"memory_format": torch.contiguous_format}
                    result = branch.graph.call_function(
                        torch.ops.aten.clone.default, (node,), options
                    )
                else:
                    arguments, options = (list(value.shape), 0), {"dtype": value.dtype}
                    result = branch.graph.call_function(
                        torch.ops.aten.full.default, arguments, options
                    )
            result.meta["val"] = value
            _append_results(branch.graph, [result])
        cond.meta["val"] = (*cond.meta["val"], value)
        with cond.graph.inserting_after(cond):
            node = cond.graph.call_function(operator.getitem, (cond, len(cond.meta["val"]) - 1))
        node.meta["val"] = value
        place = program.branch_of.get(cond)
    return node


def _append_results(graph: Graph, nodes: Sequence[Node]) -> None:
    output = graph.output_node()
    output.args = ((*results_of(graph), *nodes),)
