"""Finds a bias that does not fit into its integers."""

from collections.abc import Collection

import torch
from torch.fx import Node

from opgap.tasks.graphs.operators import arguments, is_dequantize
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tags import HANDLE, get_tag

_FULL = 0.999 * torch.iinfo(torch.int32).max


def clipped_channels(program: Program, handles: Collection[int]) -> list[int]:
    for node in (it for it in program.calls if get_tag(it, HANDLE) in handles):
        bias = arguments(node).get("bias") if hasattr(node.target, "_schema") else None
        if isinstance(bias, Node) and is_dequantize(bias):
            steps = program.constants.get(bias.all_input_nodes[0])
            if steps is not None and (full := steps.double().abs() >= _FULL).any():
                channels: list[int] = full.nonzero().flatten().tolist()
                return channels
    return []
