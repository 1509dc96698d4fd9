"""Marks on nodes. `meta["custom"]` is what survives quantization, saving and lowering."""

from typing import Any

from torch.fx import Node

ORIGIN = "opgap_origin"
"""The number of the operator as first exported, before functionalization."""
SOURCE = "opgap_source"
HANDLE = "opgap_handle"
RESULT = "opgap_result"
"""The origin and output index of a replaced operator, on the node that now has its value."""
STANDS_FOR = "opgap_stands_for"
"""The handle and output index of the value that a node has, as when a norm is folded into it."""
OP = "opgap_op"
MODULE = "opgap_module"
"""With OP, the ATen operator that an edge node came from, and its module's path."""
SHAPE = "opgap_shape"
"""The shape of that ATen node's result."""
SERIAL = "opgap_serial"
"""Tells ATen operators apart where handles do not: several may share one, or have none."""
OUTPUT = "opgap_output"
"""For a node that the program returns, the handle and output index of the float model's."""
ROLE = "opgap_role"

OPERATOR = "operator"
"""The node is the handle's operator."""
PART = "part"
"""The node is one of several that the handle's operator was decomposed into."""
INSERTED = "inserted"
"""The node was added beside the handle's operator, as a quantize is."""


DELEGATION_TAG = "delegation_tag"
"""ExecuTorch's own mark, in `meta` itself, of the partition that a node is in."""


def get_tag(node: Node, name: str) -> Any:
    return (node.meta.get("custom") or {}).get(name)


def set_tag(node: Node, name: str, value: Any) -> None:
    # A new dictionary: nodes that were traced from one node share theirs.
    node.meta["custom"] = {**(node.meta.get("custom") or {}), name: value}
