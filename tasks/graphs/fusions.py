"""Which neighbouring operators a delegate merges, so that there is no tensor between them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from opgap.tasks.graphs.operators import base_name, is_batch_norm

CLAMPS = ("relu", "relu6", "hardtanh")


@dataclass(frozen=True)
class Fusions:
    fuses: Callable[[Node, Node], bool] = lambda operator, reader: False
    """Given an ATen operator and its only reader."""
    crosses_quantizers: bool = False
    """It merges the two also when the graph quantizes and dequantizes between them."""
    hides: Callable[[Node], bool] = lambda operator: False
    """Operators whose output, when only the delegate reads it, cannot be returned as it is."""


def is_convolution(node: Node) -> bool:
    return base_name(node).startswith("conv")


def _feeds_norm_or_clamp(operator: Node, reader: Node) -> bool:
    is_product = is_convolution(operator) or base_name(operator) == "linear"
    if is_batch_norm(reader):
        return is_product
    is_sum = is_batch_norm(operator) or base_name(operator) == "add"
    return base_name(reader) in CLAMPS and (is_product or is_sum)


NORMS_AND_CLAMPS = Fusions(_feeds_norm_or_clamp, crosses_quantizers=True)
"""What an accelerator applies to its accumulators before it writes them out."""
