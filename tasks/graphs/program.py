"""One method of a functional exported program, as a flat list of nodes."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from opgap.tasks.graphs.loops import Loop
from opgap.tasks.graphs.operators import (
    WHILE,
    is_cond,
    is_dequantize,
    is_loop,
    is_random,
    results_of,
    subgraphs,
)
from opgap.tasks.graphs.streaming import streamed_layers


class Program:
    """The graph with its branches and loop bodies opened up, as nodes like any other."""

    def __init__(self, exported: ExportedProgram) -> None:
        self.exported = exported
        self.calls: list[Node] = []
        self.constants: dict[Node, Any] = {}
        self.dequantized: dict[Node, torch.Tensor] = {}
        """Weights that have been computed once, and that every call needs again."""
        self.inputs: list[Node] = []
        self.state: dict[Node, str] = {}
        """The placeholders of mutable buffers, with their names."""
        self.buffers: dict[str, Node] = {}
        self.operands: dict[Node, Node] = {}
        """For a subgraph's placeholder or a write, the node whose value it has."""
        self.loop_of: dict[Node, Node] = {}
        """For a node in a loop's body, the loop. Its value is that of every step, stacked."""
        self.branch_of: dict[Node, tuple[Node, bool]] = {}
        """For a node in a branch, the cond and the truth value that selects it."""
        self._writes: dict[str, Node] = {}
        self.updates: dict[str, Node] = {}
        """The value that a call leaves in each buffer or input that it writes to."""
        self._bind_placeholders()
        self.buffer_names = {node: name for name, node in self.buffers.items()}
        self._open(exported.graph_module)
        self.outputs = [value for value in self.returned() if isinstance(value, Node)]
        """The outputs that the program computes."""
        self.varying = self._find_varying()
        """The nodes whose value depends on the inputs or on state."""

    def returned(self) -> list[Any]:
        """Every output that the caller gets: nodes, and constants such as None."""
        specs = self.exported.graph_signature.output_specs
        results = zip(results_of(self.exported.graph), specs, strict=True)
        return [value for value, spec in results if spec.kind is OutputKind.USER_OUTPUT]

    def trains(self, node: Node) -> bool:
        """A weight that requires gradients. Some operators decompose otherwise without that."""
        name = self.exported.graph_signature.inputs_to_parameters.get(node.name)
        return name is not None and self.exported.state_dict[name].requires_grad

    def sources(self, node: Node) -> list[Node]:
        """The nodes that a node reads, seen through the border of a branch."""
        return [self.outside(source) for source in node.all_input_nodes]

    def outside(self, node: Node) -> Node:
        while node in self.operands:
            node = self.operands[node]
        return node

    def write(self, name: str) -> Node | None:
        """A node for the write to a buffer or an input, which the graph only implies.

        Where a quantizer has dropped the write, it has the value from before the call.
        """
        source = self.updates.get(name) or self._writable.get(name)
        if source and name not in self._writes:
            node = self._writes[name] = Graph().call_function(torch.ops.aten.copy_.default)
            node.meta["val"], self.operands[node] = source.meta["val"], source
        return self._writes.get(name)

    def around(self, node: Node) -> list[Node]:
        """The conds and loops that it is in, innermost first."""
        parent = self.branch_of[node][0] if node in self.branch_of else self.loop_of.get(node)
        return [parent, *self.around(parent)] if parent else []

    def has_fixed_steps(self, node: Node) -> bool:
        """Every step of each loop around it computes it, and their number is known beforehand."""
        around = self.around(node)
        while around and is_cond(around[-1]):
            around.pop()
        return all(is_loop(it) and it.target is not WHILE for it in around)

    @functools.cached_property
    def made_of_buffers(self) -> dict[Node, set[str]]:
        """For the values that no input has a part in, the buffers that do."""
        found = {node: {name} for node, name in self.buffer_names.items()}
        for node in self.calls:
            if all(it in found or it not in self.varying for it in self.sources(node)):
                found[node] = {name for it in self.sources(node) for name in found.get(it, ())}
        return found

    @functools.cached_property
    def linears(self) -> list[Node]:
        """Those outside any branch or loop whose weight and bias are stored, perhaps quantized."""
        stored = self.constants.keys() - self.varying

        def is_stored(value: Any) -> bool:
            parts = value.all_input_nodes if value and is_dequantize(value) else [value]
            return value is None or stored.issuperset(parts)

        calls = (it for it in self.calls if it.target is torch.ops.aten.linear.default)
        return [
            node
            for node in calls
            if node.args[0] in self.varying and not (node.kwargs or self.around(node))
            if all(map(is_stored, node.args[1:]))
        ]

    @functools.cached_property
    def streamed(self) -> dict[Node, Node]:
        return streamed_layers(self.linears)

    @property
    def _writable(self) -> dict[str, Node]:
        return {**self.buffers, **{input_name(at): it for at, it in enumerate(self.inputs)}}

    def _bind_placeholders(self) -> None:
        signature, graph = self.exported.graph_signature, self.exported.graph
        stored = {**self.exported.constants, **self.exported.state_dict}
        for node, spec in zip(
            graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
        ):
            if spec.kind is InputKind.USER_INPUT:
                self.inputs.append(node)
                continue
            value = stored.get(str(spec.target))
            self.constants[node] = value.detach() if isinstance(value, torch.Tensor) else value
            if spec.kind is InputKind.BUFFER:
                self.buffers[str(spec.target)] = node
        positions = {node.name: position for position, node in enumerate(self.inputs)}
        for value, result in zip(results_of(graph), signature.output_specs, strict=True):
            name = str(result.target)
            if result.kind is OutputKind.BUFFER_MUTATION and name in self.buffers:
                self.state[self.buffers[name]], self.updates[name] = name, value
            elif result.kind is OutputKind.USER_INPUT_MUTATION:
                self.updates[input_name(positions[name])] = value

    def _open(self, module: GraphModule) -> list[Node]:
        """Returns its own calls."""
        own = []
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.constants[node] = getattr(module, node.target)
            if node.op != "call_function":
                continue
            if is_cond(node):
                for truth, subgraph in zip((True, False), subgraphs(node), strict=True):
                    placeholders = subgraph.graph.find_nodes(op="placeholder")
                    self.operands.update(zip(placeholders, node.args[3], strict=True))
                    self.branch_of.update(dict.fromkeys(self._open(subgraph), (node, truth)))
            elif is_loop(node):
                self._open_loop(node, Loop.of(node))
            self.calls.append(node)
            own.append(node)
        return own

    def _open_loop(self, node: Node, loop: Loop) -> None:
        count = len(loop.carried) + len(loop.sliced)
        for subgraph in loop.graphs:
            placeholders = subgraph.graph.find_nodes(op="placeholder")
            fixed = zip(placeholders[count:], loop.fixed, strict=True)
            self.operands.update(pair for pair in fixed if isinstance(pair[1], Node))
            self.loop_of.update(dict.fromkeys([*placeholders[:count], *self._open(subgraph)], node))

    def _find_varying(self) -> set[Node]:
        varying = {
            *self.inputs,
            *self.state,
            *(it for it in self.loop_of if it.op == "placeholder"),
        }
        for node in self.calls:
            if is_random(node) or not varying.isdisjoint(self.sources(node)):
                varying.add(node)
        return varying


Methods = dict[str, Program]


def input_name(position: int) -> str:
    """What a written input is called among the state. No buffer's name has a space."""
    return f"input {position}"


def as_methods(programs: Mapping[str, ExportedProgram]) -> Methods:
    return {name: Program(program) for name, program in programs.items()}
