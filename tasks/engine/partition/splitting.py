"""Cuts what is left of a partition into pieces that depend on each other in no cycle."""

from collections.abc import Collection, Mapping, Sequence

import networkx as nx
from networkx.utils import UnionFind
from torch.fx import Node

from opgap.tasks.graphs.delegation.constants import Constants

Clusters = Mapping[Node, tuple[Node, ...]]


def entangled(nodes: Sequence[Node], clusters: Clusters, withdrawn: Collection[Node]) -> list[Node]:
    """Nodes that both feed and read a withdrawn one, through a cluster that cannot be cut."""
    stuck = [
        component
        for component in nx.strongly_connected_components(_cluster_graph(nodes, clusters))
        if any(head in withdrawn for head in component)
    ]
    heads = set().union(*stuck)
    return [node for node in nodes if clusters[node][0] in heads and node not in withdrawn]


def split(
    nodes: Sequence[Node], clusters: Clusters, withdrawn: Collection[Node], constants: Constants
) -> list[tuple[Node, ...]]:
    """No path leaves a valid partition and comes back, so only paths inside it can make a cycle.

    A node's level counts how often a path to it has left for the CPU. A path through a withdrawn
    node thus never joins two nodes of one level.
    """
    steps = nx.condensation(_cluster_graph(nodes, clusters))
    step_of = {node: steps.graph["mapping"][clusters[node][0]] for node in nodes}
    on_cpu = {step_of[node] for node in nodes if node in withdrawn}
    levels: dict[int, int] = {}
    for step in nx.topological_sort(steps):
        arriving = (
            levels[before] + (step in on_cpu and before not in on_cpu)
            for before in steps.predecessors(step)
        )
        levels[step] = max(arriving, default=0)
    kept = [node for node in nodes if node not in withdrawn]
    joined = UnionFind()
    for node in kept:
        step = step_of[node]
        # Neighbours stay together, and so do readers of one tensor.
        shared = (
            source
            for source in (node, *node.all_input_nodes)
            if source in step_of or source not in constants
        )
        joined.union(step, *((levels[step], source) for source in shared))
    pieces: dict[object, list[Node]] = {}
    for node in kept:
        pieces.setdefault(joined[step_of[node]], []).append(node)
    return [tuple(piece) for piece in pieces.values()]


def _cluster_graph(nodes: Sequence[Node], clusters: Clusters) -> "nx.DiGraph[Node]":
    graph: nx.DiGraph[Node] = nx.DiGraph()
    graph.add_nodes_from(clusters[node][0] for node in nodes)
    graph.add_edges_from(
        (clusters[source][0], clusters[node][0])
        for node in nodes
        for source in node.all_input_nodes
        if source in clusters
    )
    return graph
