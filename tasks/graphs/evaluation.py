"""Evaluates a program node by node, from whichever values are known."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opgap.tasks.graphs.loops import Loop
from opgap.tasks.graphs.operators import (
    base_name,
    is_cond,
    is_dequantize,
    is_loop,
    results_of,
    subgraphs,
)
from opgap.tasks.graphs.program import Program, input_name
from opgap.tasks.graphs.streaming import KEPT_WEIGHT_BYTES, stream

State = Mapping[str, torch.Tensor]
"""Buffers by name. One that is missing is as the program has it."""
Steps = tuple[int, ...]
"""The step of each loop around a node, outermost first."""
Known = Callable[[Node], Any]
Adjust = Callable[[Node, Any, Steps], Any]
CANNOT_COMPUTE = RuntimeError, IndexError, ValueError
"""What an operator raises on values that a wrong program has made."""
_MOST_COPIED_BYTES = 256 << 20


def unchanged(node: Node, value: Any, steps: Steps) -> Any:
    return value


def known_except(wanted: Node, known: Known) -> Known:
    """So that one node is computed again, from what is known of the others."""
    return lambda node: None if node is wanted else known(node)


class Evaluation:
    """One call's values, computed on demand.

    `known` supplies a node's value, or None to have it computed from the nodes that it reads.
    `adjust` may change each constant and each computed value.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        known: Known = lambda node: None,
        adjust: Adjust = unchanged,
        state: State | None = None,
    ) -> None:
        self._program, self._known, self._adjust = program, known, adjust
        self._state = state or {}
        self._values: dict[Node, Any] = {
            node: _in_its_dtype(node, value)
            for node, value in zip(program.inputs, inputs, strict=True)
        }
        self._uses: Counter[Node] | None = None
        """Once it is set, a value is forgotten when all of its readers have been computed."""
        self._inside: dict[Node, int] = {}
        """The loops that this is one step of."""
        self._loops: dict[Node, list[Evaluation]] = {}

    def value(self, wanted: Node) -> Any:
        # A stack, not recursion: a graph can be thousands of operators deep.
        pending = [wanted]
        while pending:
            node = pending[-1]
            if node in self._values or self._recall(node):
                pending.pop()
            elif missing := [need for need in self._needs(node) if need not in self._values]:
                pending.extend(missing)
            elif loop := self._loop_around(node):
                self._values[node] = _stacked([step.value(node) for step in self._steps(loop)])
            else:
                self._set(node, self._compute(node))
        return self._values[wanted]

    def outputs(self, written_inputs: Sequence[int] = ()) -> list[Any]:
        self._uses = self._uses or Counter()
        written = (self._program.write(input_name(position)) for position in written_inputs)
        return [self.value(node) for node in (*self._program.outputs, *written) if node]

    def next_state(self) -> dict[str, torch.Tensor]:
        """The buffers that the call writes to."""
        writes = ((name, self._program.write(name)) for name in self._program.state.values())
        return {name: self.value(node) for name, node in writes if node}

    def is_reached(self, node: Node) -> bool:
        """False for a node in a branch that this sample does not take."""
        if node not in self._program.branch_of:
            return node not in self._program.loop_of or self.is_reached(self._program.loop_of[node])
        cond, truth = self._program.branch_of[node]
        return self.is_reached(cond) and bool(map_arg(cond.args[0], self.value)) == truth

    def walk(self) -> Iterator[tuple[Node, Any]]:
        """Every value in order, each forgotten once nothing else needs it."""
        self._uses = Counter()
        for node in self._program.calls:
            if self._program.has_fixed_steps(node) and self.is_reached(node):
                yield node, self.value(node)

    @staticmethod
    def advance_together(evaluations: Sequence["Evaluation"]) -> None:
        """Takes those of one program through each linear layer at once.

        On a few tokens, most of a layer's time goes to reading its weights.
        """
        for it in evaluations:
            it._uses = Counter()
        for layer in evaluations[0]._program.linears if len(evaluations) > 1 else ():
            source, waiting = layer.all_input_nodes[0], dict[Evaluation, torch.Tensor]()
            # One that cannot go on raises again when it is asked for its outputs.
            for it in evaluations:
                with contextlib.suppress(*CANNOT_COMPUTE):
                    if layer not in it._values and it._known(layer) is None:
                        waiting[it] = it.value(source)
            with contextlib.suppress(*CANNOT_COMPUTE):
                if len(waiting) > 1:
                    for it, result in zip(waiting, _at_once(layer, waiting), strict=True):
                        it._set(layer, result)

    def _set(self, node: Node, computed: Any) -> None:
        self._values[node] = self._adjusted(node, computed)
        if self._uses is None:
            return
        for source in node.all_input_nodes:
            self._uses[source] += 1
            if source.op == "call_function" and self._uses[source] == len(source.users):
                self._values.pop(source, None)

    def _recall(self, node: Node) -> bool:
        if node in self._program.constants:
            value = self._program.constants[node]
            if (name := self._program.buffer_names.get(node)) and name in self._state:
                value = self._state[name].to(value.dtype)
            self._values[node] = self._adjusted(node, value)
        elif node.op == "call_function" and (value := self._known(node)) is not None:
            self._values[node] = value[tuple(self._inside.values())] if self._inside else value
        return node in self._values

    def _adjusted(self, node: Node, value: Any) -> Any:
        return self._adjust(node, value, tuple(self._inside.values()))

    def _loop_around(self, node: Node) -> Node | None:
        """The outermost that has still to be entered."""
        around = reversed(self._program.around(node)) if self._program.loop_of else ()
        return next((it for it in around if is_loop(it) and it not in self._inside), None)

    def _steps(self, node: Node) -> list["Evaluation"]:
        if node in self._loops:
            return self._loops[node]
        loop, steps = Loop.of(node), self._loops.setdefault(node, [])
        carried, sliced, fixed = map_arg(
            [[*loop.carried], [*loop.sliced], [*loop.fixed]], self.value
        )
        while not sliced or len(steps) < len(sliced[0]):
            step = copy.copy(self)
            given = [*carried, *(it[len(steps)] for it in sliced), *fixed]
            step._inside, step._loops, step._uses = {**self._inside, node: len(steps)}, {}, None
            step._values = {
                placeholder: value
                for part in loop.graphs
                for placeholder, value in zip(
                    part.graph.find_nodes(op="placeholder"), given, strict=True
                )
            }
            if loop.condition and not step.value(results_of(loop.condition.graph)[0]):
                break
            carried = map_arg([*loop.next_carried], step.value)
            steps.append(step)
        return steps

    def _loop_result(self, node: Node) -> list[Any]:
        loop, steps = Loop.of(node), self._steps(node)
        carried = map_arg([*loop.next_carried], steps[-1].value)
        return [*carried, *(_stacked([step.value(it) for step in steps]) for it in loop.stacked)]

    def _needs(self, node: Node) -> list[Node]:
        if loop := self._loop_around(node):
            return loop.all_input_nodes
        if node in self._program.operands:
            return [self._program.operands[node]]
        if weight := self._program.streamed.get(node):
            return [
                it for it in (*node.all_input_nodes, *weight.all_input_nodes) if it is not weight
            ]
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
        if is_loop(node) and self._steps(node):
            return self._loop_result(node)
        if weight := self._program.streamed.get(node):
            return stream(node, weight, self._values.__getitem__)
        constants, weights = self._program.constants, self._program.dequantized
        is_stored = (self._values[it] is constants.get(it) for it in node.all_input_nodes)
        if not (is_dequantize(node) and all(is_stored)):
            return self._call(node)
        if node not in weights:
            # Beyond those that stay, there is room for one, which is mostly needed twice in a row.
            if sum(it.nbytes for it in weights.values()) >= KEPT_WEIGHT_BYTES:
                weights.popitem()
            weights[node] = self._call(node)
        return weights[node]

    def _call(self, node: Node) -> Any:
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


def _at_once(layer: Node, sources: Mapping[Evaluation, torch.Tensor]) -> Sequence[torch.Tensor]:
    joined, source = copy.copy(next(iter(sources))), torch.stack([*sources.values()])
    if _suits_onednn(source, *map(joined._program.constants.get, layer.all_input_nodes[1:])):
        source = source.to_mkldnn()
    joined._values, joined._adjust, joined._uses = (
        {layer.all_input_nodes[0]: source},
        unchanged,
        None,
    )
    # Copies, since as_strided would read the others' memory.
    return [it.clone() for it in joined.value(layer).to_dense()]


def _suits_onednn(source: torch.Tensor, weight: Any, *bias: Any) -> bool:
    """On AMD's cores it takes half of MKL's time.

    It copies the weight, and misreads a bias that is no plain row.
    """
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if (
        not has_both
        or source.dtype is not torch.float32
        or any(it is None for it in (weight, *bias))
    ):
        return False
    return weight.nbytes <= _MOST_COPIED_BYTES and all(
        it.shape == weight.shape[:1] and it.is_contiguous() for it in bias
    )


def _in_its_dtype(node: Node, value: Any) -> Any:
    """A program that was cast takes the float model's inputs too."""
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.to(node.meta["val"].dtype) if is_float else value


def _as_traced(node: Node, value: Any) -> Any:
    """as_strided reads memory, and a stored tensor has lost its layout."""
    order = node.meta["val"].dim_order()
    if value.storage_offset() or not value.is_contiguous():
        return value
    return torch.empty_permuted(value.shape, order, dtype=value.dtype).copy_(value)


def _stacked(values: Sequence[Any]) -> Any:
    """An operator's results at each step. None for one that has no tensor, such as a check."""
    if isinstance(values[0], list | tuple):
        return [_stacked(column) for column in zip(*values, strict=True)]
    return torch.stack([*values]) if isinstance(values[0], torch.Tensor) else None
