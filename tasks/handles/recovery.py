"""Gives provenance back to nodes that a quantizer's passes made without any.

The graph is run before and after those passes. A new node that has the value of an operator which
is gone is that operator's result, and the new nodes behind it are its parts.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import GraphModule, Interpreter, Node

from opgap.tasks.graphs.operators import is_getitem, producer
from opgap.tasks.graphs.tags import ORIGIN, RESULT, get_tag, set_tag

_SAMPLED_ELEMENTS = 256
_RELATIVE_ERROR = 1e-3


@dataclass(frozen=True)
class _Sketch:
    """Enough of a tensor to know it again."""

    shape: tuple[int, ...]
    values: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        flat = tensor.detach().reshape(-1)
        count = min(_SAMPLED_ELEMENTS, flat.numel())
        places = torch.linspace(0, flat.numel() - 1, count, dtype=torch.float64).long()
        return cls(tuple(tensor.shape), flat[places].real.double().nan_to_num(0, 1e30, -1e30))

    def resembles(self, other: Self) -> bool:
        if self.shape != other.shape:
            return False
        return bool((self.values - other.values).norm() <= _RELATIVE_ERROR * self.values.norm())


class _Sketcher(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.sketches: dict[Node, _Sketch] = {}

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node.op == "call_function" and isinstance(value, torch.Tensor):
            self.sketches[node] = _Sketch.of(value)
        return value


@torch.no_grad()
def _sketch(module: GraphModule, inputs: Sequence[Any]) -> dict[Node, _Sketch]:
    state = [(buffer, buffer.clone()) for buffer in module.buffers()]
    sketcher = _Sketcher(module)
    sketcher.run(*copy.deepcopy(inputs), enable_io_processing=False)
    for buffer, value in state:
        buffer.copy_(value)
    return sketcher.sketches


class Provenance:
    """What each operator of a module computes, noted before passes change the module."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self._inputs = inputs
        self._values: dict[tuple[int, int], _Sketch] = {}
        self._ops: dict[int, Any] = {}
        for node, sketch in _sketch(module, inputs).items():
            operator, index = producer(node)
            if (origin := get_tag(operator, ORIGIN)) is not None:
                self._values[origin, index], self._ops[origin] = sketch, operator.target

    def restore(self, module: GraphModule) -> GraphModule:
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        by_origin: dict[int | None, list[Node]] = defaultdict(list)
        for node in calls:
            by_origin[get_tag(node, ORIGIN)] += [] if is_getitem(node) else [node]
        replaced = [
            key
            for key in self._values
            if [node.target for node in by_origin[key[0]]] != [self._ops[key[0]]]
        ]
        if not replaced:
            return module
        results = self._find_results(replaced, _sketch(module, self._inputs))
        for node in calls:
            if node in results:
                _claim(node, *results[node])
        return module

    def _find_results(
        self, replaced: Sequence[tuple[int, int]], sketches: dict[Node, _Sketch]
    ) -> dict[Node, tuple[int, int]]:
        candidates: dict[tuple[int, ...], list[tuple[Node, int | None]]] = defaultdict(list)
        for node in reversed(sketches):
            operator, index = producer(node)
            origin = get_tag(operator, ORIGIN)
            own = self._values.get((origin, index))
            is_unchanged = own is not None and own.resembles(sketches[node])
            candidates[sketches[node].shape].append((node, origin if is_unchanged else None))
        results: dict[Node, tuple[int, int]] = {}
        for key in reversed(replaced):
            wanted = self._values[key]
            for node, keeps_value_of in candidates[wanted.shape]:
                is_open = node not in results and keeps_value_of in (None, key[0])
                if is_open and wanted.resembles(sketches[node]):
                    results[node] = key
                    break
        return results


def _claim(result: Node, origin: int, index: int) -> None:
    set_tag(result, RESULT, [origin, index])
    pending = [result]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and get_tag(node, ORIGIN) is None:
            set_tag(node, ORIGIN, origin)
            pending += node.all_input_nodes
