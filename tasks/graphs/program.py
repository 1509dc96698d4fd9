"""A functional exported program, evaluated node by node from whichever values are known."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from opgap.tasks.graphs.operators import base_name, is_cond, is_random, subgraphs


class Program:
    """The graph with its cond branches opened up: their nodes are listed like any other."""

    def __init__(self, exported: ExportedProgram) -> None:
        self.exported = exported
        self.calls: list[Node] = []
        self.constants: dict[Node, Any] = {}
        self.inputs: list[Node] = []
        self.state: dict[Node, str] = {}
        """The placeholders of mutable buffers, with their names."""
        self.operands: dict[Node, Node] = {}
        """For a branch's placeholder, the node outside that it stands for."""
        self.branch_of: dict[Node, tuple[Node, bool]] = {}
        """For a node in a branch, the cond and the truth value that selects it."""
        self._bind_placeholders()
        self._open(exported.graph_module, None)
        self.outputs = [value for value in self.returned() if isinstance(value, Node)]
        """The outputs that the program computes."""
        self.varying = self._find_varying()
        """The nodes whose value depends on the inputs or on state."""

    def returned(self) -> list[Any]:
        """Every output that the caller gets: nodes, and constants such as None."""
        specs = self.exported.graph_signature.output_specs
        results = zip(results_of(self.exported.graph), specs, strict=True)
        return [value for value, spec in results if spec.kind is OutputKind.USER_OUTPUT]

    def sources(self, node: Node) -> list[Node]:
        """The nodes that a node reads, seen through the border of a branch."""
        return [self.outside(source) for source in node.all_input_nodes]

    def outside(self, node: Node) -> Node:
        while node in self.operands:
            node = self.operands[node]
        return node

    def _bind_placeholders(self) -> None:
        signature = self.exported.graph_signature
        stored = {**self.exported.constants, **self.exported.state_dict}
        placeholders = self.exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                self.inputs.append(node)
                continue
            value = stored.get(str(spec.target))
            self.constants[node] = value.detach() if isinstance(value, torch.Tensor) else value
            if spec.target in signature.buffers_to_mutate.values():
                self.state[node] = str(spec.target)

    def _open(self, module: GraphModule, branch: tuple[Node, bool] | None) -> None:
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.constants[node] = getattr(module, node.target)
            if node.op != "call_function":
                continue
            if is_cond(node):
                for truth, subgraph in zip((True, False), subgraphs(node), strict=True):
                    placeholders = subgraph.graph.find_nodes(op="placeholder")
                    self.operands.update(zip(placeholders, node.args[3], strict=True))
                    self._open(subgraph, (node, truth))
            self.calls.append(node)
            if branch:
                self.branch_of[node] = branch

    def _find_varying(self) -> set[Node]:
        varying = {*self.inputs, *self.state}
        for node in self.calls:
            if is_random(node) or not varying.isdisjoint(self.sources(node)):
                varying.add(node)
        return varying


class Evaluation:
    """One sample's values, computed on demand.

    `known` supplies a node's value, or None to have it computed from the nodes that it reads.
    `adjust` may change each constant and each computed value.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        known: Callable[[Node], Any] = lambda node: None,
        adjust: Callable[[Node, Any], Any] = lambda node, value: value,
    ) -> None:
        self._program, self._known, self._adjust = program, known, adjust
        self._values: dict[Node, Any] = dict(zip(program.inputs, inputs, strict=True))
        self._uses: Counter[Node] | None = None
        """Once it is set, a value is forgotten when all of its readers have been computed."""

    def value(self, wanted: Node) -> Any:
        # A stack, not recursion: a graph can be thousands of operators deep.
        pending = [wanted]
        while pending:
            node = pending[-1]
            if node in self._values or self._recall(node):
                pending.pop()
            elif missing := [need for need in self._needs(node) if need not in self._values]:
                pending.extend(missing)
            else:
                self._values[node] = self._adjust(node, self._compute(node))
                self._forget_inputs(node)
        return self._values[wanted]

    def outputs(self) -> list[Any]:
        self._uses = Counter()
        return [self.value(node) for node in self._program.outputs]

    def is_reached(self, node: Node) -> bool:
        """False for a node in a branch that this sample does not take."""
        if node not in self._program.branch_of:
            return True
        cond, truth = self._program.branch_of[node]
        return self.is_reached(cond) and bool(map_arg(cond.args[0], self.value)) == truth

    def walk(self) -> Iterator[tuple[Node, Any]]:
        """Every value in order, each forgotten once nothing else needs it."""
        self._uses = Counter()
        for node in self._program.calls:
            if self.is_reached(node):
                yield node, self.value(node)

    def _forget_inputs(self, node: Node) -> None:
        if self._uses is None:
            return
        for source in node.all_input_nodes:
            self._uses[source] += 1
            if source.op == "call_function" and self._uses[source] == len(source.users):
                self._values.pop(source, None)

    def _recall(self, node: Node) -> bool:
        if node in self._program.constants:
            self._values[node] = self._adjust(node, self._program.constants[node])
        elif node.op == "call_function" and (value := self._known(node)) is not None:
            self._values[node] = value
        return node in self._values

    def _needs(self, node: Node) -> list[Node]:
        if node in self._program.operands:
            return [self._program.operands[node]]
        if not is_cond(node):
            return node.all_input_nodes
        predicate = node.args[0]
        if isinstance(predicate, Node) and predicate not in self._values:
            return [predicate]
        return [result for result in self._taken(node) if isinstance(result, Node)]

    def _compute(self, node: Node) -> Any:
        if node in self._program.operands:
            return self._values[self._program.operands[node]]
        if is_cond(node):
            return map_arg(self._taken(node), self._values.__getitem__)
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        assert callable(node.target)
        if base_name(node) == "as_strided":
            args = (_as_traced(node.all_input_nodes[0], args[0]), *args[1:])
        try:
            return node.target(*args, **kwargs)
        except RuntimeError:
            # A stored tensor has lost the strides that a view was traced with.
            if node.target is not torch.ops.aten.view.default:
                raise
            return torch.ops.aten.reshape.default(*args, **kwargs)

    def _taken(self, cond: Node) -> tuple[Any, ...]:
        if_true, if_false = subgraphs(cond)
        branch = if_true if map_arg(cond.args[0], self._values.__getitem__) else if_false
        return results_of(branch.graph)


def _as_traced(node: Node, value: Any) -> Any:
    """as_strided reads memory, and a stored tensor has lost its layout."""
    order = node.meta["val"].dim_order()
    if value.storage_offset() or not value.is_contiguous():
        return value
    return torch.empty_permuted(value.shape, order, dtype=value.dtype).copy_(value)


def results_of(graph: Graph) -> tuple[Any, ...]:
    results = graph.output_node().args[0]
    return tuple(results) if isinstance(results, list | tuple) else (results,)
