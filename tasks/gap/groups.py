"""A group: the operators between one tap and the taps before it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from opgap.artifacts.results import Tap
from opgap.tasks.graphs.operators import node_ids, producer, yields_tensor
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tags import FOLDED, HANDLE, INSERTED, ROLE, get_tag


@dataclass(frozen=True, eq=False)
class Group:
    tap: Tap
    node: Node
    """The tapped node, in the target's program."""
    reference_node: Node
    """The node with the same value in the float program."""
    handles: tuple[int, ...]
    reads: tuple[Node, ...]
    """The tapped nodes and placeholders that feed it."""

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.node.meta["val"].dtype
        return dtype

    def dequantize(self, value: torch.Tensor) -> torch.Tensor:
        if self.tap.scale is None:
            return value
        return (value.float() - (self.tap.zero_point or 0)) * self.tap.scale

    def represent(self, value: torch.Tensor) -> torch.Tensor:
        """A float tensor as the target would hold it at this tap."""
        if self.tap.scale is None:
            return value.to(self.dtype)
        assert callable(self.node.target)
        quantized: torch.Tensor = self.node.target(value, *self.node.args[1:], **self.node.kwargs)
        return quantized


def find_groups(target: Program, reference: Program, taps: Sequence[Tap]) -> list[Group]:
    nodes = {node_id: node for node, node_id in node_ids(target.exported.graph_module).items()}
    reference_nodes = {
        (get_tag(node, HANDLE), producer(node)[1]): node
        for node in reference.calls
        if yields_tensor(node)
    }
    tapped = {nodes[tap.node_id]: tap for tap in taps}
    groups = []
    for node, tap in tapped.items():
        inside, reads, pending = {node}, {}, [node]
        while pending:
            for source in target.sources(pending.pop()):
                if source in tapped or source.op != "call_function":
                    reads[source] = None
                elif source not in inside:
                    inside.add(source)
                    pending.append(source)
        own = [member for member in inside if get_tag(member, ROLE) != INSERTED]
        handles = {get_tag(member, tag) for member in own for tag in (HANDLE, FOLDED)} - {None}
        reference_node = reference_nodes[tap.debug_handle, tap.output_index]
        groups.append(Group(tap, node, reference_node, tuple(sorted(handles)), tuple(reads)))
    return groups
