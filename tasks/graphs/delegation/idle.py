"""Finds the nodes of a partition that compute nothing, alone or together."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from opgap.tasks.graphs.delegation.constants import Constants
from opgap.tasks.graphs.delegation.costs import shape_of
from opgap.tasks.graphs.delegation.no_ops import NoOp, match_no_op
from opgap.tasks.graphs.operators import (
    base_name,
    first_tensor,
    is_dequantize,
    is_getitem,
    is_helper,
    is_quantize,
)

_PERMUTES = ("permute", "transpose", "t")


@dataclass(frozen=True)
class _Carried:
    """What has happened to a tensor's elements since the last operator that computed."""

    order: torch.Tensor | None = None
    """Where each element came from. None while they are in their first order."""
    encoding: tuple[Any, ...] | None = None


def find_idle(
    nodes: Sequence[Node], constants: Constants, free: Collection[NoOp]
) -> tuple[dict[Node, NoOp], list[Node]]:
    """The no-ops, and the quantizes that give an unchanged tensor another scale or zero point."""
    fixed = (node for node in nodes if node in constants and not is_helper(node))
    no_ops: dict[Node, NoOp] = dict.fromkeys(fixed if "constant" in free else (), "constant")
    carried: dict[Node, _Carried] = {}
    requantizations = []
    for node in nodes:
        source = next(iter(node.all_input_nodes), None)
        before = carried.get(source, _Carried()) if source else _Carried()
        if node in constants:
            continue
        if is_dequantize(node):
            carried[node] = replace(before, encoding=_encoding(node))
        elif is_quantize(node):
            carried[node] = before
            if before.encoding not in (None, _encoding(node)):
                requantizations.append(node)
        elif is_getitem(node):
            carried[node] = before
        elif base_name(node) in _PERMUTES:
            if "cancelled permute" in free and (permuted := _permute(node, before)):
                carried[node] = permuted
        elif (match := match_no_op(node, constants)) and match[0] in free:
            no_ops[node], carried[node] = match[0], carried.get(match[1], _Carried())
    no_ops.update(dict.fromkeys(_cancelled_permutes(carried), "cancelled permute"))
    return no_ops, requantizations


def _encoding(node: Node) -> tuple[Any, ...]:
    """Scale, zero point and integer type. Quantizers differ on whether the range has -128."""
    integers = first_tensor(node if is_quantize(node) else node.all_input_nodes[0])
    return *node.args[1:3], getattr(integers, "dtype", None)


def _permute(node: Node, before: _Carried) -> _Carried | None:
    shape = shape_of(node.all_input_nodes[0])
    if shape is None:
        return None
    first_order = torch.arange(torch.Size(shape).numel(), dtype=torch.int32)
    order = first_order if before.order is None else before.order
    assert callable(node.target)
    moved = node.target(order.reshape(shape), *node.args[1:], **node.kwargs).reshape(-1)
    return replace(before, order=None if torch.equal(moved, first_order) else moved)


def _cancelled_permutes(carried: dict[Node, _Carried]) -> list[Node]:
    """Those whose order nothing sees: every path from them leads back to the first order."""
    settled: set[Node] = set()
    for node in reversed(carried):
        if carried[node].order is None or settled.issuperset(node.users):
            settled.add(node)
    return [node for node in carried if node in settled and base_name(node) in _PERMUTES]
