"""Which nodes of an edge program do not depend on its inputs, and their values."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import map_arg

from opgap.tasks.compat.pytorch import FakeTensor
from opgap.tasks.graphs.operators import base_name, call_nodes, is_random


def constant_inputs(program: ExportedProgram) -> dict[Node, str]:
    """The placeholders that are neither the caller's nor state, with their stored names."""
    signature, placeholders = program.graph_signature, program.graph.find_nodes(op="placeholder")
    mutated = {*signature.buffers_to_mutate.values()}
    return {
        node: str(spec.target)
        for node, spec in zip(placeholders, signature.input_specs, strict=True)
        if spec.kind is not InputKind.USER_INPUT and spec.target not in mutated
    }


class _Unknown(Exception):
    pass


class Constants:
    def __init__(self, program: ExportedProgram, weights: Mapping[str, Any]) -> None:
        """`weights` is the real state dictionary. A partitioner's program has a fake one."""
        stored = {**program.constants, **program.state_dict}
        stored.update({name: weights[name] for name in program.state_dict if name in weights})
        self._stored = {node: stored.get(name) for node, name in constant_inputs(program).items()}
        self._nodes = set(self._stored)
        for node in call_nodes(program.graph_module):
            has_fixed_inputs = self._nodes.issuperset(node.all_input_nodes) or _reads_a_shape(node)
            if has_fixed_inputs and not is_random(node):
                self._nodes.add(node)

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def value(self, argument: Any) -> Any:
        """A literal, or a constant node's tensor. None if it varies or cannot be known."""
        try:
            return map_arg(argument, self._evaluate)
        except _Unknown:
            return None

    def _evaluate(self, node: Node) -> Any:
        if node in self._stored:
            value = self._stored[node]
            if isinstance(value, FakeTensor):
                # A scalar that ExecuTorch lifted after the real weights were seen.
                value = getattr(node.meta.get("val"), "constant", None)
            if value is None:
                raise _Unknown
            return value
        if node not in self._nodes:
            raise _Unknown
        read = _blank if _reads_a_shape(node) else self._evaluate
        args, kwargs = map_arg((node.args, node.kwargs), read)
        assert callable(node.target)
        return node.target(*args, **kwargs)


def _reads_a_shape(node: Node) -> bool:
    if base_name(node) not in ("full_like", "zeros_like", "ones_like"):
        return False
    is_static = all(isinstance(size, int) for size in node.meta["val"].shape)
    return is_static and len(node.all_input_nodes) == 1


def _blank(node: Node) -> torch.Tensor:
    return torch.empty(node.meta["val"].shape, dtype=node.meta["val"].dtype)
