"""Estimates of a node's arithmetic and of its tensor's bytes, from shapes alone."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.graphs.delegation.constants import constant_inputs
from opgap.tasks.graphs.operators import arguments, base_name, first_tensor, is_dequantize

# Which argument's last axis is summed over.
_PRODUCTS = {"linear": 0, "mm": 0, "bmm": 0, "matmul": 0, "addmm": 1, "baddbmm": 1}


def shape_of(node: Node) -> list[int] | None:
    """A dynamic size counts as the example's. None if a size depends on data."""
    tensor = first_tensor(node)
    if tensor is None:
        return None
    sizes = [size.node.hint if isinstance(size, torch.SymInt) else size for size in tensor.shape]
    return None if None in sizes else [int(size) for size in sizes]


def bytes_of(node: Node) -> int:
    tensor = first_tensor(node)
    return 0 if tensor is None else _elements(node) * tensor.element_size()


def weight_bytes(program: ExportedProgram) -> Counter[Node]:
    """Each constant's bytes go to its first reader. State is no part of a program's bytes."""
    sizes = Counter[Node]()
    for node in constant_inputs(program):
        if node.users:
            reader = min(node.users)
            sizes[reader] += bytes_of(node) // (2 if _has_four_bits(node, reader) else 1)
    return sizes


def _has_four_bits(weight: Node, reader: Node) -> bool:
    """Such a weight takes a byte for each value until it is packed."""
    given = arguments(reader) if is_dequantize(reader) and reader.args[0] is weight else {}
    low, high = given.get("quant_min"), given.get("quant_max")
    return isinstance(low, int) and isinstance(high, int) and high - low < 16


def operations_of(node: Node) -> int:
    """Multiply-adds for a product or a convolution, and else one for each element touched."""
    name, written = base_name(node), _elements(node)
    if name in _PRODUCTS:
        return written * math.prod(_shape(node.args[_PRODUCTS[name]])[-1:])
    if name.startswith("conv") and "weight" in (given := arguments(node)):
        is_transposed = given.get("transposed") or "transpose" in name
        positions = _elements(node.all_input_nodes[0]) if is_transposed else written
        return positions * math.prod(_shape(given["weight"])[1:])
    if "scaled_dot_product" in name:
        query, key = (_shape(argument) for argument in node.args[:2])
        return (math.prod(query) + written) * math.prod(key[-2:-1])
    if name.startswith(("max_pool", "avg_pool")):
        kernel = arguments(node)["kernel_size"]
        return int(written * math.prod(kernel if len(kernel) > 1 or "1d" in name else kernel * 2))
    return max([written, *map(_elements, node.all_input_nodes[:1])])


def _shape(argument: object) -> Sequence[int]:
    return (shape_of(argument) if isinstance(argument, Node) else None) or [0]


def _elements(node: Node) -> int:
    shape = shape_of(node)
    return 0 if shape is None else math.prod(shape)
