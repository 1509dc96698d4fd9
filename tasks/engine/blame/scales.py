"""Finds the operator that makes a small part of an output share a large one's scale."""

from collections.abc import Collection

from torch.fx import Node

from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.graphs.operators import is_static_quantize
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tags import HANDLE, get_tag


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
