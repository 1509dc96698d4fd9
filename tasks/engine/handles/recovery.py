"""Gives provenance back to nodes that a quantizer's passes made without any.

The graph is run before and after those passes. A new node that has the value of an operator which
is gone is that operator's result, and the new nodes behind it are its parts.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from typing_extensions import Self

from opgap.tasks.graphs.fusions import is_convolution
from opgap.tasks.graphs.operators import is_batch_norm, is_getitem, producer
from opgap.tasks.graphs.state import values_restored
from opgap.tasks.graphs.tags import ORIGIN, RESULT, get_tag, set_tag

_SAMPLED_ELEMENTS = 256
_RELATIVE_ERROR = 1e-3


@dataclass(frozen=True)
class _Sketch:
    """Enough of a tensor to know it again."""

    shape: tuple[int, ...]
    values: torch.Tensor

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        flat = tensor.detach().reshape(-1)
        count = min(_SAMPLED_ELEMENTS, flat.numel())
        places = torch.linspace(0, flat.numel() - 1, count, dtype=torch.float64).long()
        return cls(tuple(tensor.shape), flat[places].real.double().nan_to_num(0, 1e30, -1e30))

    def resembles(self, other: Self, in_any_shape: bool = False) -> bool:
        if self.size != other.size or not (in_any_shape or self.shape == other.shape):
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
    sketcher = _Sketcher(module)
    with values_restored(module.buffers()):
        sketcher.run(*copy.deepcopy(inputs), enable_io_processing=False)
    return sketcher.sketches


class Provenance:
    """What each operator of a module computes, noted before passes change the module."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self._inputs = inputs
        self._subgraphs = [part for part in module.modules() if part is not module]
        self._values: dict[tuple[int, int], _Sketch] = {}
        self._ops: dict[int, Any] = {}
        self._normalized: dict[int, int] = {}
        """For a batch norm, the operator that it can be folded into, which keeps the new nodes."""
        for node, sketch in _sketch(module, inputs).items():
            operator, index = producer(node)
            if (origin := get_tag(operator, ORIGIN)) is not None:
                self._values[origin, index], self._ops[origin] = sketch, operator.target
                source = operator.all_input_nodes[0] if is_batch_norm(operator) else None
                if source and len(source.users) == 1 and is_convolution(source):
                    self._normalized[origin] = get_tag(source, ORIGIN)

    def restore(self, module: GraphModule) -> GraphModule:
        """A quantizer is also shown each branch and loop body, for which there are no inputs."""
        if module in self._subgraphs:
            return module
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
        sketches = _sketch(module, self._inputs)
        results = self._find(replaced, sketches, {}, in_any_shape=False)
        # A conv1d that became a conv2d may only be reshaped again after its activation.
        lost = [key for key in replaced if key not in results.values()]
        reshaped = self._find(lost, sketches, results, in_any_shape=True)
        for node in calls:
            if node in results:
                set_tag(node, RESULT, list(results[node]))
            if key := results.get(node) or reshaped.get(node):
                _claim(node, self._normalized.get(key[0], key[0]))
        return module

    def _find(
        self,
        keys: Sequence[tuple[int, int]],
        sketches: dict[Node, _Sketch],
        taken: Container[Node],
        in_any_shape: bool,
    ) -> dict[Node, tuple[int, int]]:
        candidates: dict[int, list[tuple[Node, int | None]]] = defaultdict(list)
        for node in (node for node in reversed(sketches) if node not in taken):
            operator, index = producer(node)
            origin = get_tag(operator, ORIGIN)
            own = self._values.get((origin, index))
            is_unchanged = own is not None and own.resembles(sketches[node])
            candidates[sketches[node].size].append((node, origin if is_unchanged else None))
        found: dict[Node, tuple[int, int]] = {}
        for key in reversed(keys):
            wanted = self._values[key]
            for node, keeps_value_of in candidates[wanted.size]:
                is_open = node not in found and keeps_value_of in (None, key[0])
                if is_open and wanted.resembles(sketches[node], in_any_shape):
                    found[node] = key
                    break
        return found


def _claim(last: Node, origin: int) -> None:
    pending = [last]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and get_tag(node, ORIGIN) is None:
            set_tag(node, ORIGIN, origin)
            pending += node.all_input_nodes
