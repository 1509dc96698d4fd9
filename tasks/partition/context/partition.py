"""A proposed partition, as rules see it."""

import functools
from collections.abc import Callable, Collection, Sequence

from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.partition.context.constants import Constants
from opgap.tasks.partition.context.costs import bytes_of, operations_of
from opgap.tasks.partition.context.idle import Idleness, find_idle, is_helper
from opgap.tasks.partition.context.no_ops import NoOp


class Partition:
    """The edge nodes that would become one delegate call."""

    def __init__(
        self,
        nodes: Sequence[Node],
        program: ExportedProgram,
        constants: Constants,
        free: Collection[NoOp],
    ) -> None:
        self.nodes = tuple(nodes)
        """Every call node, in the graph's order."""
        self.program = program
        self._constants, self._free, self._members = constants, free, frozenset(nodes)

    def __contains__(self, node: object) -> bool:
        return node in self._members

    @functools.cached_property
    def operators(self) -> tuple[Node, ...]:
        """The nodes without their quantizes, dequantizes and getitems."""
        return tuple(node for node in self.nodes if not is_helper(node))

    @property
    def no_ops(self) -> dict[Node, NoOp]:
        """The operators that are free for this backend here, each with its kind."""
        return self._idleness.no_ops

    @functools.cached_property
    def compute(self) -> tuple[Node, ...]:
        """The other operators, and any requantization that changes values."""
        busy = (node for node in self.operators if node not in self.no_ops)
        return (*busy, *self._idleness.requantizations)

    @functools.cached_property
    def operations(self) -> int:
        return sum(map(operations_of, self.compute))

    @functools.cached_property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes outside whose values it is handed at run time."""
        sources = (source for node in self.nodes for source in node.all_input_nodes)
        return tuple(
            source
            for source in dict.fromkeys(sources)
            if source not in self
            and (source.op == "call_function" or source not in self._constants)
        )

    @functools.cached_property
    def outputs(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if not self._members.issuperset(node.users))

    @functools.cached_property
    def border_bytes(self) -> int:
        return sum(map(bytes_of, (*self.inputs, *self.outputs)))

    @functools.cached_property
    def _idleness(self) -> Idleness:
        return find_idle(self.nodes, self._constants, self._free)


Rule = Callable[[Node, Partition], str | None]
"""Returns why the node may not be in this partition, or None if it may."""


def rule_name(rule: Rule) -> str:
    return str(getattr(rule, "name", None) or getattr(rule, "__name__", type(rule).__name__))
