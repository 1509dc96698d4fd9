"""The parts of a scan, a map or a while_loop, under the same names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from opgap.tasks.graphs.operators import MAP, SCAN, results_of, subgraphs


@dataclass(frozen=True)
class Loop:
    """Each graph takes what is carried, one slice of each of `sliced`, and what is fixed."""

    body: GraphModule
    carried: Sequence[Any]
    sliced: Sequence[Any]
    fixed: Sequence[Any]
    condition: GraphModule | None = None
    """Only a while_loop has one, and so no known number of steps."""

    @classmethod
    def of(cls, node: Node) -> "Loop":
        graphs, given = subgraphs(node), list[Any](node.args)
        if node.target is SCAN:
            return cls(graphs[0], *given[1:4])
        if node.target is MAP:
            return cls(graphs[0], (), *given[1:3])
        return cls(graphs[1], given[2], (), given[3], condition=graphs[0])

    @property
    def graphs(self) -> list[GraphModule]:
        return [*filter(None, (self.condition, self.body))]

    @property
    def next_carried(self) -> tuple[Any, ...]:
        return results_of(self.body.graph)[: len(self.carried)]

    @property
    def stacked(self) -> tuple[Any, ...]:
        """The body's results that the loop returns for every step."""
        return results_of(self.body.graph)[len(self.carried) :]
