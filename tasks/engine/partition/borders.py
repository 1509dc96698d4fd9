"""The values that enter and leave a partition: their bytes, and their sizes if those vary."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.graphs.delegation.costs import bytes_of
from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.scalars import is_symbolic
from opgap.tasks.graphs.tensors import dtype_name


@dataclass
class Border:
    """What crosses at one node."""

    bytes: int = 0
    symbolic: list[str] = field(default_factory=list)
    """As in 'in float32[1, ids.1]' or 'out SymInt 2*ids.1'."""


def find_borders(pieces: Iterable[Partition], program: ExportedProgram) -> dict[Node, Border]:
    """An output counts for the node that makes it, and an input for its first reader."""
    names, borders = _symbol_names(program), defaultdict[Node, Border](Border)
    for piece in pieces:
        reader = {it: node for node in reversed(piece.nodes) for it in node.all_input_nodes}
        crossings = [("in", it, reader[it]) for it in piece.inputs]
        for direction, value, node in crossings + [("out", it, it) for it in piece.outputs]:
            borders[node].bytes += bytes_of(value)
            if text := _symbolic_text(value, names):
                borders[node].symbolic.append(f"{direction} {text}")
    return borders


def _symbol_names(program: ExportedProgram) -> dict[Any, Any]:
    """Each dimension is called after the first axis of an input that has it, as in 'ids.1'."""
    names: dict[Any, Any] = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                names.setdefault(size.node.expr, sympy.Symbol(f"{node.name}.{axis}", integer=True))
    return names


def _symbolic_text(node: Node, names: Mapping[Any, Any]) -> str | None:
    def text(size: Any) -> str:
        return str(size.node.expr.xreplace(names)) if hasattr(size, "node") else str(size)

    value = node.meta.get("val")
    if is_symbolic(node):
        return f"{type(value).__name__} {text(value)}"
    if isinstance(value, torch.Tensor) and not all(isinstance(it, int) for it in value.shape):
        return f"{dtype_name(value.dtype)}[{', '.join(map(text, value.shape))}]"
    return None
