"""The Neutron delegate's lowering, rules, fusions and reasons."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from executorch.backends.nxp.neutron_partitioner import (
    NeutronPartitioner,
    supported_ops,
)
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition as FxPartition

from opgap.tasks.backends.bundling import IrBackend
from opgap.tasks.backends.lowering import Lowering, Step, to_executorch
from opgap.tasks.backends.nxp import steps
from opgap.tasks.backends.nxp.litert import LiteRt
from opgap.tasks.backends.nxp.reasons import collect_refusals, weights_of
from opgap.tasks.backends.nxp.target import NxpTarget
from opgap.tasks.compat.nxp_sdk import has_sdk
from opgap.tasks.graphs.delegation.no_ops import EVERY_NO_OP
from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.delegation.rules import NeedsCompute
from opgap.tasks.graphs.delegation.traits import Traits
from opgap.tasks.graphs.fusions import Fusions
from opgap.tasks.graphs.operators import base_name

_FUSED = ("relu", "hardtanh", "clamp", "sigmoid", "tanh")


class Neutron(IrBackend):
    interpreter = LiteRt
    script_needs = "ai-edge-litert"
    partitioner_arguments = "..."
    noting_refusals = staticmethod(collect_refusals)
    target: NxpTarget

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        return Traits(
            free=EVERY_NO_OP,
            rules=(NeedsCompute(), _ConvertersAccept(partitioner)),
            clusters=_clusters,
            edge_options=steps.own_options,
        )

    def lowering(self) -> Lowering:
        return Lowering(
            quantizer=partial(steps.make_quantizer, soc=self.target.soc),
            prepare=steps.prepare,
            partitioner=partial(steps.make_partitioner, soc=self.target.soc),
            to_edge=partial(steps.lower_to_neutron, compiles=self.makes_program),
            passes=(steps.remove_added_conversions,),
            to_executorch=partial(to_executorch, extract_delegate_segments=False),
        )

    @property
    def makes_program(self) -> bool:
        return has_sdk() and super().makes_program

    def ir_of(self, delegate: LoweredBackendModule) -> tuple[bytes, Collection[str]]:
        return steps.convert_to_ir(delegate.original_module, self.target.soc)

    def script_loader(self) -> Step:
        return partial(steps.interpret, soc=self.target.soc)

    def fusions(self) -> Fusions:
        # A delegated operator has a quantize after it, unless the quantizer fused an activation.
        return Fusions(
            lambda operator, reader: base_name(reader) in _FUSED,
            # The converter can call a permute's output channels-first while it is not.
            hides=lambda operator: base_name(operator) in ("permute", "transpose"),
        )


class _ConvertersAccept:
    """NXP's own checks of a node in its partition, which have to hold for the pieces too."""

    name = "neutron_converter"

    def __init__(self, partitioner: NeutronPartitioner) -> None:
        self._partitioner = partitioner
        self._context = functools.lru_cache(1)(self._read_context)

    def __call__(self, node: Node, partition: Partition) -> str | None:
        converter = supported_ops.get(node.target)
        if converter is None:
            return None
        partitions, weights = self._context(partition)
        options = self._partitioner.custom_delegation_options
        spec = self._partitioner.neutron_target_spec
        if converter.supports_partitioning_result(node, partitions, options, spec, weights):
            return None
        return "NXP's converter does not accept it alone, or at the border of its partition"

    def _read_context(self, partition: Partition) -> tuple[list[FxPartition], Any]:
        return [FxPartition(0, partition.nodes)], weights_of(self._partitioner, partition.program)


def _clusters(program: ExportedProgram) -> Iterable[list[Node]]:
    clusters = defaultdict(list)
    for node in program.graph.nodes:
        if "cluster" in node.meta:
            clusters[node.meta["cluster"]].append(node)
    return clusters.values()
