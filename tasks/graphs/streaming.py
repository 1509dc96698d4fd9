"""Linear layers whose quantized weights are too many to keep in float."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opgap.tasks.graphs.operators import base_name, is_dequantize

KEPT_WEIGHT_BYTES = 600 << 20
# So many stay in the processor's cache between being made and being multiplied.
_VALUES_AT_ONCE = 1 << 18


def streamed_layers(linears: Iterable[Node]) -> dict[Node, Node]:
    """With the node that dequantizes each one's weight. None, if all of those can be kept."""
    found = {it: weight for it in linears if _has_scales_by_row(weight := it.all_input_nodes[1])}
    size = sum(it.meta["val"].nbytes for it in {*found.values()})
    return found if size > KEPT_WEIGHT_BYTES else {}


def stream(layer: Node, weight: Node, value_of: Callable[[Node], Any]) -> torch.Tensor:
    """Dequantizes a few rows at a time, so that the whole weight is never in memory."""
    given: Any = map_arg(((*layer.args[::2], None), weight.args, weight.kwargs), value_of)
    (source, bias, *_), (integers, block, scales, zeros, *others), named = given
    scales, zeros = (it if it is None else it.view(len(integers), -1) for it in (scales, zeros))
    assert callable(weight.target)
    # Filled in place: small results between the pieces would keep malloc from reusing their memory.
    result: torch.Tensor = source.new_empty((*source.shape[:-1], len(integers)))
    step = max(_VALUES_AT_ONCE // integers.shape[1], 1)
    for start in range(0, len(integers), step):
        own, scale, zero, added = (
            it if it is None else it[start : start + step] for it in (integers, scales, zeros, bias)
        )
        rows = weight.target(own, block, scale, zero, *others, **named)
        result[..., start : start + step] = torch.nn.functional.linear(source, rows, added)
    return result


def _has_scales_by_row(weight: Node) -> bool:
    is_affine = is_dequantize(weight) and base_name(weight) == "dequantize_affine"
    return is_affine and list[Any](weight.args)[1][:-1] == [1]
