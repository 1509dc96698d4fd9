"""What a backend tells context-aware partitioning about itself."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.graphs.delegation.no_ops import EVERY_NO_OP, NoOp
from opgap.tasks.graphs.delegation.partition import Rule


@dataclass(frozen=True)
class Traits:
    free: frozenset[NoOp] = EVERY_NO_OP - {"layout change"}
    rules: tuple[Rule, ...] = ()
    """Those that the backend needs to be correct."""
    clusters: Callable[[ExportedProgram], Iterable[Iterable[Node]]] = lambda program: ()
    """Nodes that it only takes together, beyond an operator's quantizes and constants."""
    pairs_quantizers: bool = False
    """A quantize belongs with its dequantize, and neither with an operator. Borders are float."""
    edge_options: Callable[[ExportedProgram], dict[str, Any]] = lambda program: {}
    """Its other arguments to `to_edge_transform_and_lower`."""
