"""The sizes that are only known at run time, where they enter and leave a partition."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.scalars import is_symbolic
from opgap.tasks.graphs.tensors import dtype_name


def symbol_names(program: ExportedProgram) -> dict[Any, Any]:
    """Each dimension is called after the first axis of an input that has it, as in 'ids.1'."""
    names: dict[Any, Any] = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                names.setdefault(size.node.expr, sympy.Symbol(f"{node.name}.{axis}", integer=True))
    return names


def symbolic_borders(piece: Partition, names: Mapping[Any, Any]) -> dict[Node, list[str]]:
    """As in 'in float32[1, ids.1]' or 'out SymInt 2*ids.1', by the node that reads or makes it."""

    def text(size: Any) -> str:
        return str(size.node.expr.xreplace(names)) if hasattr(size, "node") else str(size)

    def describe(node: Node) -> str | None:
        value = node.meta.get("val")
        if is_symbolic(node):
            return f"{type(value).__name__} {text(value)}"
        if isinstance(value, torch.Tensor) and not all(isinstance(it, int) for it in value.shape):
            return f"{dtype_name(value.dtype)}[{', '.join(map(text, value.shape))}]"
        return None

    found: dict[Node, list[str]] = defaultdict(list)
    for source in piece.inputs:
        if what := describe(source):
            found[next(it for it in piece.nodes if source in it.all_input_nodes)].append(
                f"in {what}"
            )
    for node in piece.outputs:
        if what := describe(node):
            found[node].append(f"out {what}")
    return found
