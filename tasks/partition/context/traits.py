"""What a backend tells the context layer about itself."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.configs.targets import BACKENDS
from opgap.tasks.partition.context.no_ops import EVERY_NO_OP, NoOp
from opgap.tasks.partition.context.partition import Rule


@dataclass(frozen=True)
class Traits:
    free: frozenset[NoOp] = EVERY_NO_OP - {"layout change"}
    rules: tuple[Rule, ...] = ()
    """Those that the backend needs to be correct."""
    clusters: Callable[[ExportedProgram], Iterable[Iterable[Node]]] = lambda program: ()
    """Nodes that it only takes together, beyond an operator's quantizes and constants."""
    edge_options: Callable[[ExportedProgram], dict[str, Any]] = lambda program: {}
    """Its other arguments to `to_edge_transform_and_lower`."""


def traits_of(partitioner: Partitioner) -> Traits:
    names = {kind.__name__ for kind in type(partitioner).__mro__}
    for target in BACKENDS.values():
        if target.partitioner_class in names:
            traits: Traits = pkgutil.resolve_name(target.adapter).traits(partitioner)
            return traits
    return Traits()
