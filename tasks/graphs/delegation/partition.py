"""A proposed partition, as rules see it."""

from collections.abc import Callable, Collection, Sequence

from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.graphs.delegation.constants import Constants
from opgap.tasks.graphs.delegation.costs import bytes_of, operations_of
from opgap.tasks.graphs.delegation.idle import find_idle
from opgap.tasks.graphs.delegation.no_ops import NoOp
from opgap.tasks.graphs.operators import is_helper


class Partition:
    """The edge nodes that would become one delegate call."""

    def __init__(
        self,
        nodes: Sequence[Node],
        program: ExportedProgram,
        constants: Constants,
        free: Collection[NoOp],
    ) -> None:
        # All at once, since lowering moves the nodes out of their graph.
        self._members = members = frozenset(nodes)
        no_ops, requantizations = find_idle(nodes, constants, free)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        self.program = program
        self.nodes = tuple(nodes)
        """Every call node, in the graph's order."""
        self.operators = tuple(node for node in nodes if not is_helper(node))
        """The nodes without their quantizes, dequantizes and getitems."""
        self.no_ops = no_ops
        """The operators that are free for this backend here, each with its kind."""
        busy = (node for node in self.operators if node not in no_ops)
        self.compute = (*busy, *requantizations)
        """The other operators, and any requantization that changes values."""
        self.operations = sum(map(operations_of, self.compute))
        self.inputs = tuple(
            source
            for source in sources
            if source not in members and (source.op == "call_function" or source not in constants)
        )
        """The nodes outside whose values it is handed at run time."""
        self.outputs = tuple(node for node in nodes if not members.issuperset(node.users))
        self.border_bytes = sum(map(bytes_of, (*self.inputs, *self.outputs)))

    def __contains__(self, node: object) -> bool:
        return node in self._members


Rule = Callable[[Node, Partition], str | None]
"""Returns why the node may not be in this partition, or None if it may."""


def rule_name(rule: Rule) -> str:
    return str(getattr(rule, "name", None) or getattr(rule, "__name__", type(rule).__name__))
