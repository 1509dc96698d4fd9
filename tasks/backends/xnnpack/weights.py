"""4-bit weights with dynamic 8-bit activations, for a module that export has made."""

from collections.abc import Callable

from torch.fx import GraphModule, Node

from opgap.tasks.graphs.layers import quantize_weights, weight_of


def quantize_in_four_bits(
    module: GraphModule,
    group_size: int,
    embedding: str,
    keeps_float: Callable[[Node], bool] = lambda node: False,
) -> None:
    """Groups have to divide a layer's inputs."""
    ways = {"linear": (4, group_size), "int4": (4, group_size), "int8": (8, None)}

    def way_of(node: Node, op: str) -> tuple[int, int | None] | None:
        is_kept = keeps_float(node) or weight_of(module, node).shape[1] % group_size
        return None if is_kept else ways.get(embedding if op == "embedding" else op)

    quantize_weights(module, way_of)
