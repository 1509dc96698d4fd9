"""Cuts some operators out of the float program, as a module of their own."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from opgap.tasks.graphs.evaluation import Evaluation, State
from opgap.tasks.graphs.operators import (
    first_tensor,
    is_getitem,
    is_quantization,
    op_name,
    producer,
    subgraphs,
    yields_tensor,
)
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.scalars import is_check, is_symbolic
from opgap.tasks.graphs.tags import HANDLE, ORIGIN, get_tag, set_tag


@dataclass(frozen=True)
class Piece:
    module: GraphModule
    inputs: list[Node]
    """The whole program's nodes whose values it takes."""


def is_unit(program: Program, node: Node) -> bool:
    """An operator that a search can leave in or out. The rest come with those that need them."""
    is_helper = is_getitem(node) or is_symbolic(node) or is_check(node) or _converts(node)
    return node in program.varying and not is_helper


def operator_kind(node: Node) -> str:
    """Its operator and arguments, with only the dtype and the rank of a tensor."""

    def describe(source: Node) -> object:
        tensor = first_tensor(source)
        return None if tensor is None else (tensor.dtype, tensor.dim())

    return f"{op_name(node)} {map_arg((node.args, node.kwargs), describe)}"  # type: ignore[arg-type]


def written_in(program: Program, handles: Collection[int], writes: Collection[str]) -> list[str]:
    """The buffers that a piece writes to: the chosen ones, and those whose value it computes."""
    members = _members(program, handles)
    return [it for it in program.state.values() if it in writes or program.updates[it] in members]


def cut(
    program: Program, handles: Collection[int], writes: Collection[str], state: State
) -> Piece | None:
    """What the operators read from others becomes an input, and what others read an output.

    `state` has the buffers that the pieces of a model's methods keep. None if it has no operator.
    """
    members, written = _members(program, handles), written_in(program, handles, writes)
    if not (members or written):
        return None
    root, graph = torch.nn.Module(), Graph()
    constants = Evaluation(program, [None] * len(program.inputs))
    read = [source for node in members for source in program.sources(node)]
    read += (node for name in written for node in (program.updates[name], program.buffers[name]))
    sources = [source for source in dict.fromkeys(read) if source not in members]
    kept = {node: name for node in sources if (name := program.buffer_names.get(node, "")) in state}
    inputs = [it for it in sources if it in program.varying and it not in kept]
    copies = {source: graph.placeholder(f"x{index}") for index, source in enumerate(inputs)}
    for source in (it for it in sources if it not in copies):
        if source in kept:
            root.register_buffer(
                name := f"state{[*state].index(kept[source])}", state[kept[source]]
            )
            copies[source] = graph.get_attr(name)
        else:
            copies[source] = _hold(
                root, graph, source, constants.value(source), program.trains(source)
            )
    for node in members:
        copies[node] = graph.node_copy(node, lambda source: copies[program.outside(source)])
        copies[node].meta.pop("val", None)
        set_tag(copies[node], ORIGIN, get_tag(node, HANDLE))
        for inner in (inner for branch in subgraphs(node) for inner in _all_nodes(branch)):
            set_tag(inner, ORIGIN, get_tag(inner, HANDLE))
    outputs = [
        copies[node]
        for node in members
        if yields_tensor(node) and any(_is_outside(user, members) for user in node.users)
    ]
    held = {name: copies[program.buffers[name]] for name in written}
    # What a write has stored shows in the next call.
    aten = torch.ops.aten
    outputs += (
        graph.call_function(aten.clone.default, (held[it],)) for it in written if it in writes
    )
    for name, buffer in held.items():
        graph.call_function(aten.copy_.default, (buffer, copies[program.updates[name]]))
    # A value that nothing reads is still computed, and may be what crashes.
    graph.output(tuple(outputs or [copies[node] for node in members if yields_tensor(node)][-1:]))
    return Piece(GraphModule(root, graph), inputs)


def _members(program: Program, handles: Collection[int]) -> dict[Node, None]:
    """In the program's order. A cond or a loop brings its operators, which else stand alone."""
    chosen = {
        node
        for node in program.calls
        if get_tag(producer(node)[0], HANDLE) in handles and (node.users or not is_getitem(node))
    }
    chosen -= {node for node in chosen if not chosen.isdisjoint(program.around(node))}
    for node in reversed(program.calls):
        if node in chosen:
            # In a quantized graph, a backend knows an operator by the conversions around it.
            sources = program.sources(node)
            chosen.update(it for it in sources if is_symbolic(it) or _converts(it))
    for node in filter(_converts, program.calls):
        if not is_getitem(node) and node.args[0] in chosen and node in program.varying:
            chosen.add(node)
    chosen.update(
        it for it in program.calls if is_getitem(it) and it.users and it.args[0] in chosen
    )
    # What the checks say of a number is what lets export reason about it.
    for node in program.calls:
        sources = program.sources(node)
        is_about_numbers = is_symbolic(node) or is_check(node)
        if is_about_numbers and sources and all(it in chosen and is_symbolic(it) for it in sources):
            chosen.add(node)
    return dict.fromkeys(node for node in program.calls if node in chosen)


def _converts(node: Node) -> bool:
    return is_quantization(producer(node)[0])


def _is_outside(user: Node, members: Collection[Node]) -> bool:
    return user not in members and not (is_check(user) or is_symbolic(user))


def _all_nodes(module: GraphModule) -> list[Node]:
    parts = (part for part in module.modules() if isinstance(part, GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def _hold(root: torch.nn.Module, graph: Graph, source: Node, value: object, trains: bool) -> Node:
    """A weight, a tensor that is made of weights alone, or a cond's branch."""
    name = f"held{len(graph.nodes)}"
    if isinstance(value, torch.Tensor) and source.name.startswith("p_"):
        root.register_parameter(name, torch.nn.Parameter(value.clone(), trains))
    elif isinstance(value, torch.Tensor):
        root.register_buffer(name, value.clone())
    else:
        setattr(root, name, value)
    return graph.get_attr(name)
