"""What a program's weights are stored as."""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.graphs.operators import yields_tensor


def has_integer_weights(program: ExportedProgram) -> bool:
    """As layers have that were quantized by hand, with none of torch's quantize operators."""
    signature = program.graph_signature
    stored = {*signature.inputs_to_parameters, *signature.inputs_to_buffers}
    return any(
        node.meta["val"].dim() > 1 and "mask" not in node.name and _becomes_float(node)
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in stored and node.meta["val"].dtype in (torch.int8, torch.uint8)
    )


def _becomes_float(node: Node) -> bool:
    """Perhaps once it is unpacked. A mask becomes booleans first."""
    return any(
        dtype.is_floating_point or (dtype is not torch.bool and _becomes_float(user))
        for user in filter(yields_tensor, node.users)
        for dtype in [user.meta["val"].dtype]
    )
