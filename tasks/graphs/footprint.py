"""How many bytes a call of an exported program returns and computes, at any size."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from opgap.artifacts.facts import Argument
from opgap.configs.dims import Size
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.graphs.operators import call_nodes, is_rearrangement
from opgap.tasks.graphs.saving import input_values, output_values


class Footprint:
    def __init__(self, program: ExportedProgram, arguments: Sequence[Argument]) -> None:
        self._extents = [
            (_expression(value.shape[axis]), extent)
            for argument, value in zip(arguments, input_values(program), strict=True)
            for axis, extent in argument.extents.items()
        ]
        nodes = (it for it in call_nodes(program.graph_module) if not is_rearrangement(it))
        self._returned = _bytes_of(output_values(program))
        self._computed = _bytes_of(it.meta.get("val") for it in nodes)
        self._known: dict[Any, int] = {}

    def returned(self, size: Size) -> int:
        return self._at(self._returned, size)

    def computed(self, size: Size) -> int:
        return self._at(self._computed, size)

    def _at(self, total: Any, size: Size) -> int:
        """A length that depends on the data counts as 1."""
        known = {it: size[extent.dim] for own, extent in self._extents for it in own.free_symbols}
        values = {it: sympy.Integer(known.get(it, 1)) for it in total.free_symbols}
        if (key := (total, *values.items())) not in self._known:
            self._known[key] = int(total.xreplace(values))
        return self._known[key]


def _bytes_of(values: Iterable[Any]) -> Any:
    tensors = (it for it in pytree.tree_leaves([*values]) if isinstance(it, torch.Tensor))
    return sympy.Add(*(math.prod(map(_expression, it.shape)) * it.element_size() for it in tensors))


def _expression(length: int | torch.SymInt) -> Any:
    return length.node.expr if isinstance(length, torch.SymInt) else sympy.Integer(length)
