"""The nodes that are delegated together or not at all."""

from collections.abc import Iterable, Iterator, Sequence

from networkx.utils import UnionFind
from torch.fx import Node

from opgap.tasks.graphs.delegation.constants import Constants
from opgap.tasks.graphs.operators import (
    base_name,
    is_dequantize,
    is_getitem,
    is_helper,
    is_quantization,
    is_quantize,
    producer,
)

_FUSED_ACTIVATIONS = ("relu", "hardtanh", "clamp")


def find_clusters(
    nodes: Sequence[Node], constants: Constants, given: Iterable[Iterable[Node]], are_paired: bool
) -> dict[Node, tuple[Node, ...]]:
    """Each node's cluster within one partition. `given` are the backend's own."""
    members = set(nodes)
    joined = UnionFind(nodes)
    ties = (pair for node in nodes for pair in _ties(node, members, constants, are_paired))
    for group in (*given, *ties):
        joined.union(*members.intersection(group))
    clusters: dict[Node, list[Node]] = {}
    for node in nodes:
        clusters.setdefault(joined[node], []).append(node)
    return {node: cluster for cluster in map(tuple, clusters.values()) for node in cluster}


def _ties(
    node: Node, members: set[Node], constants: Constants, are_paired: bool
) -> Iterator[tuple[Node, ...]]:
    source = next(iter(node.all_input_nodes), None)
    if is_getitem(node):
        yield node, producer(node)[0]
    elif are_paired and is_quantization(node):
        yield node, *(node.users if is_quantize(node) else ())
    elif is_dequantize(node) and not members.isdisjoint(node.users):
        yield node, *node.users
    elif is_quantization(node) and _is_dynamic(node):
        yield node, *node.all_input_nodes[1:], *node.users
    elif source and (is_quantize(node) or _is_fused_activation(node, source)):
        yield node, source
    # One that several operators share would chain them all together.
    if node in constants and len(node.users) == 1:
        yield node, *node.users


def _is_dynamic(node: Node) -> bool:
    """Its scale is computed for the operator that reads it."""
    scales = (producer(source)[0] for source in node.all_input_nodes[1:2])
    return any(base_name(part).startswith("choose_qparams") for part in (node, *scales))


def _is_fused_activation(node: Node, source: Node) -> bool:
    """With no quantize between the two, the integer kernel before it applies it."""
    return (
        base_name(node) in _FUSED_ACTIVATIONS
        and not is_helper(source)
        and any(map(is_dequantize, source.all_input_nodes))
        and all(map(is_quantize, node.users))
    )
