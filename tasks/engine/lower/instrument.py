"""Makes a program return more of its nodes."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node

from opgap.tasks.graphs.loops import Loop
from opgap.tasks.graphs.operators import MAP, is_loop, results_of, subgraphs
from opgap.tasks.graphs.program import Program, input_name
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
            added.append(_hoist(node, program.around(node)))
    return_also(exported, added)
    flatten_signature(exported)
    return [positions[node] for node in nodes]


def as_int32(node: Node) -> Node:
    with node.graph.inserting_after(node):
        cast = node.graph.call_function(
            torch.ops.aten._to_copy.default, (node,), {"dtype": torch.int32}
        )
    cast.meta["val"] = node.meta["val"].to(torch.int32)
    return cast


def dequantized(quantize: Node) -> Node:
    target = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    with quantize.graph.inserting_after(quantize):
        added = quantize.graph.call_function(target, (quantize, *quantize.args[1:]))
    added.meta["val"] = quantize.meta["val"].float()
    return added


def output_positions(program: Program, written_inputs: Sequence[int] = ()) -> list[int | None]:
    """Where the outputs that the program computes are, counted back from its last output."""
    returned = program.returned()
    own = [i - len(returned) for i, value in enumerate(returned) if isinstance(value, Node)]
    # ExecuTorch returns the inputs that were written to before all else.
    first = [name for name in program.updates if name not in program.buffers]
    places = {name: index - len(first) - len(returned) for index, name in enumerate(first)}
    return [*own, *(places.get(input_name(position)) for position in written_inputs)]


def return_buffers(edge: ExportedProgram, names: Iterable[str]) -> list[str]:
    """Makes a partitioned program return those that no delegate has taken for itself.

    Such an output is the buffer's own memory, so it shows what the call has really left there.
    """
    by_name = {name: node for node, name in edge.graph_signature.inputs_to_buffers.items()}
    placeholders = {node.name: node for node in edge.graph.find_nodes(op="placeholder")}
    found = {name: placeholders[by_name[name]] for name in names if name in by_name}
    if found:
        return_also(edge, [*found.values()])
        edge.graph.output_node().meta.pop("val", None)
    return [*found]


def return_also(exported: ExportedProgram, nodes: Sequence[Node]) -> None:
    _append_results(exported.graph, nodes)
    exported.graph_signature.output_specs.extend(
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in nodes
    )
    for module in exported.graph_module.modules():
        if isinstance(module, GraphModule):
            module.recompile()


def _hoist(node: Node, around: Sequence[Node]) -> Node:
    """Brings a value out of the conds and loops that it is in."""
    for outer in around:
        value = node.meta["val"].contiguous()
        if outer.target is MAP:
            outer, node = _map_again(outer, node)
        for part in subgraphs(outer):
            with part.graph.inserting_before(part.graph.output_node()):
                result = _copy(node) if part.graph is node.graph else _zeros(part.graph, value)
            result.meta["val"] = value
            _append_results(part.graph, [result])
        if is_loop(outer):
            steps = Loop.of(outer).sliced[0].meta["val"].shape[0]
            value = value.new_empty((steps, *value.shape))
        outer.meta["val"] = (*outer.meta["val"], value)
        with outer.graph.inserting_after(outer):
            node = outer.graph.call_function(operator.getitem, (outer, len(outer.meta["val"]) - 1))
        node.meta["val"] = value
    return node


def _map_again(loop: Node, node: Node) -> tuple[Node, Node]:
    """ExecuTorch's map has one output, so each tap gets a copy of it, which as yet has none."""
    (body,), graph, copies = subgraphs(loop), Graph(), dict[Node, Node]()
    graph.graph_copy(body.graph, copies)
    graph.output((copies[node],))
    part, owner = GraphModule(body, graph), loop.graph.owning_module
    graph.eliminate_dead_code()
    graph.output_node().args = ((),)
    assert owner is not None
    owner.add_module(name := f"tapped_body_{len([*owner.children()])}", part)
    with loop.graph.inserting_before(loop):
        again = loop.graph.call_function(MAP, (loop.graph.get_attr(name), *loop.args[1:]))
    again.meta = {**loop.meta, "val": ()}
    return again, copies[node]


def _copy(node: Node) -> Node:
    """A subgraph's outputs may not alias each other, and those of two branches share a layout."""
    options: dict[str, Any] = {"memory_format": torch.contiguous_format}
    return node.graph.call_function(torch.ops.aten.clone.default, (node,), options)


def _zeros(graph: Graph, like: torch.Tensor) -> Node:
    options: dict[str, Any] = {"dtype": like.dtype}
    return graph.call_function(torch.ops.aten.full.default, (list(like.shape), 0), options)


def _append_results(graph: Graph, nodes: Sequence[Node]) -> None:
    output = graph.output_node()
    output.args = ((*results_of(graph), *nodes),)
