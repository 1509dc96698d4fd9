"""The Neutron delegate's lowering, rules, fusions and reasons."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from executorch.backends.nxp.neutron_partitioner import (
    NeutronPartitioner,
    supported_ops,
)
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition as FxPartition

from opgap.artifacts.files import IR_BUNDLE, PTE
from opgap.configs.errors import Unavailable
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import Backend, Written
from opgap.tasks.backends.lowering import Lowering, Step
from opgap.tasks.backends.nxp import steps
from opgap.tasks.backends.nxp.ir import cut_out_delegates, write_bundle
from opgap.tasks.backends.nxp.litert import LiteRt
from opgap.tasks.backends.nxp.reasons import collect_refusals, weights_of
from opgap.tasks.backends.nxp.sdk import has_sdk
from opgap.tasks.backends.nxp.target import NxpTarget
from opgap.tasks.devices.base import Device
from opgap.tasks.graphs.fusions import Fusions
from opgap.tasks.graphs.operators import base_name, has_delegates
from opgap.tasks.graphs.partitions.no_ops import EVERY_NO_OP
from opgap.tasks.graphs.partitions.partition import Partition
from opgap.tasks.graphs.partitions.rules import NeedsCompute
from opgap.tasks.graphs.partitions.traits import Traits

_FUSED = ("relu", "hardtanh", "clamp", "sigmoid", "tanh")


class Neutron(Backend):
    script_needs = "ai-edge-litert"
    target: NxpTarget

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        return Traits(
            free=EVERY_NO_OP,
            rules=(NeedsCompute(), _ConvertersAccept(partitioner)),
            clusters=_clusters,
            edge_options=steps.own_options,
        )

    def partitioner_code(self) -> str:
        return "NeutronPartitioner(...)"

    def lowering(self) -> Lowering:
        if self.method != FORWARD:
            raise Unavailable("NXP's IR runs only for a program whose one method is forward.")
        return Lowering(
            quantizer=partial(steps.make_quantizer, soc=self.target.soc),
            prepare=steps.prepare,
            partitioner=partial(steps.make_partitioner, soc=self.target.soc),
            to_edge=partial(steps.lower_to_neutron, compiles=self._compiles),
            passes=(steps.remove_added_conversions,),
        )

    def write(self, edge: EdgeProgramManager, folder: Path, **config: Any) -> Written:
        if not has_delegates(edge.exported_program().graph_module):
            return super().write(edge, folder)
        if self._compiles:
            # From a copy, since to_executorch() changes the program that it is given.
            super().write(copy.deepcopy(edge), folder, extract_delegate_segments=False)
        wiring, models = cut_out_delegates(edge, self.target.soc)
        write_bundle(folder / IR_BUNDLE, wiring, models, self.to_executorch(edge).buffer)
        return Written(IR_BUNDLE, PTE if self._compiles else None)

    def script_loader(self) -> Step:
        return partial(steps.interpret, soc=self.target.soc)

    def fusions(self) -> Fusions:
        # A delegated operator has a quantize after it, unless the quantizer fused an activation.
        return Fusions(
            lambda operator, reader: base_name(reader) in _FUSED,
            # The converter can call a permute's output channels-first while it is not.
            hides=lambda operator: base_name(operator) in ("permute", "transpose"),
        )

    def refusals(
        self, partitioner: Partitioner, program: ExportedProgram
    ) -> contextlib.AbstractContextManager[dict[Node, str]]:
        return collect_refusals(partitioner, program)

    def device(self) -> Device:
        return LiteRt()

    @property
    def _compiles(self) -> bool:
        return has_sdk() and self.purpose == "shipped"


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
