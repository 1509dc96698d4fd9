"""Finds a scale that does not suit all that shares it: a small part of an output, or a bias."""

from collections.abc import Collection

import torch
from torch.fx import Node

from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.graphs.operators import arguments, is_dequantize, is_static_quantize
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tags import HANDLE, get_tag

_FULL_BIAS = 0.999 * torch.iinfo(torch.int32).max


def clipped_channels(program: Program, handles: Collection[int]) -> list[int]:
    """Those whose bias does not fit into its integers."""
    for node in (it for it in program.calls if get_tag(it, HANDLE) in handles):
        bias = arguments(node).get("bias")
        if isinstance(bias, Node) and is_dequantize(bias):
            steps = program.constants.get(bias.all_input_nodes[0])
            if steps is not None and (full := steps.double().abs() >= _FULL_BIAS).any():
                channels: list[int] = full.nonzero().flatten().tolist()
                return channels
    return []


def shared_scale(
    program: Program, group: Group, joins: Collection[int]
) -> tuple[int, float] | None:
    """The handle of the join whose result has the scale of one of the group's quantizers."""
    scales = {*map(_scale, group.quantizers)}
    for node in program.calls:
        if get_tag(node, HANDLE) in joins:
            for scale in filter(None, scales.intersection(map(_scale, node.users))):
                return get_tag(node, HANDLE), scale
    return None


def _scale(node: Node) -> float | None:
    is_known = node.op == "call_function" and is_static_quantize(node)
    return scale if is_known and isinstance(scale := node.args[1], float) else None
