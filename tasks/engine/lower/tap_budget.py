"""Divides taps among several programs, so that each one's tensors fit a budget."""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch.fx import Node

from opgap.tasks.graphs.loops import Loop
from opgap.tasks.graphs.operators import is_loop
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import size_bounds

ItemT = TypeVar("ItemT")


def planned_bytes(program: Program, node: Node) -> int:
    """What returning the node adds. The runtime plans a dynamic tensor at its upper bound."""
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor) or node in program.outputs:
        return 0
    loops = (Loop.of(it) for it in program.around(node) if is_loop(it))
    steps = [loop.sliced[0].meta["val"].shape[0] for loop in loops]
    bounds = (size_bounds(program.exported, size) for size in (*steps, *value.shape))
    return math.prod(low if high is None else high for low, high in bounds) * value.element_size()


def divide(sizes: Mapping[ItemT, int], budget: int) -> list[list[ItemT]]:
    """The fewest runs of neighbours. An item that is larger than the budget is alone in its run."""
    runs: list[list[ItemT]] = [[]]
    used = 0
    for item, size in sizes.items():
        if size and used and used + size > budget:
            runs.append([])
            used = 0
        runs[-1].append(item)
        used += size
    return runs
