"""The Neutron delegate, by ExecuTorch's own recipe for it."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager
from executorch.backends.nxp.edge_passes.remove_additional_quantize_dequantize_nodes_pass import (
    RemoveAdditionalQDQClustersPass,
)
from executorch.backends.nxp.neutron_partitioner import (
    NeutronPartitioner,
    NeutronTargetSpec,
    supported_ops,
)
from executorch.backends.nxp.nxp_backend import (
    core_aten_ops_exception_list,
    default_preserve_ops,
    generate_neutron_compile_spec,
)
from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer
from executorch.backends.nxp.quantizer.utils import _replace_histogram_observers_for_integer_inputs
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import Partition as FxPartition
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.artifacts.results import IR_BUNDLE, PTE
from opgap.configs.targets import NxpTarget
from opgap.tasks.backends.base import Backend, Written, has_delegates
from opgap.tasks.backends.nxp.ir import NeutronNotCompiled, cut_out_delegates, write_bundle
from opgap.tasks.backends.nxp.reasons import collect_refusals, weights_of
from opgap.tasks.backends.nxp.recipe import recipe_for
from opgap.tasks.backends.nxp.sdk import has_sdk
from opgap.tasks.backends.recipe import Recipe
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.litert import LiteRt
from opgap.tasks.graphs.fusions import Fusions
from opgap.tasks.graphs.operators import base_name
from opgap.tasks.partition.context.no_ops import EVERY_NO_OP
from opgap.tasks.partition.context.partition import Partition
from opgap.tasks.partition.context.rules import NeedsCompute
from opgap.tasks.partition.context.traits import Traits

_FUSED = ("relu", "hardtanh", "clamp", "sigmoid", "tanh")


class Neutron(Backend):
    title = "NXP's IR"
    cpu_title = "An edge pass of NXP's, or else ExecuTorch's portable kernel,"
    how_to_keep_in_float = (
        "Calibrate on more typical samples, bring the values into the range that NeutronQuantizer"
        " fixes for this operator, or write it with other operators."
    )
    target: NxpTarget

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        return Traits(
            free=EVERY_NO_OP,
            rules=(NeedsCompute(), _ConvertersAccept(partitioner)),
            clusters=_clusters,
            edge_options=_edge_options,
        )

    def how_to_exclude(self, model: str, handle: int) -> str:
        return f"{super().how_to_exclude(model, handle)}, unless one of NXP's passes is at fault"

    def partitioner_code(self) -> str:
        return "NeutronPartitioner(...)"

    def quantizer(self) -> Quantizer:
        return NeutronQuantizer(NeutronTargetSpec(self.target.soc))

    def adjust_observers(self, prepared: GraphModule) -> None:
        _replace_histogram_observers_for_integer_inputs(prepared)

    def partitioner(self) -> Partitioner:
        soc = self.target.soc
        partitioner = NeutronPartitioner(
            generate_neutron_compile_spec(soc),
            NeutronTargetSpec(soc),
            post_quantization_state_dict=self._weights,
            preserve_ops=default_preserve_ops,
        )
        if not self._compiles:
            spec = partitioner.delegation_spec
            partitioner.delegation_spec = spec._replace(backend_id=NeutronNotCompiled.__name__)
        return partitioner

    def to_edge(
        self, program: ExportedProgram, partitioner: Partitioner | None
    ) -> EdgeProgramManager:
        self._weights.update(program.state_dict)
        edge = super().to_edge(program, partitioner)
        return edge.transform(NeutronEdgePassManager([RemoveAdditionalQDQClustersPass()]))

    def edge_options(self, program: ExportedProgram) -> dict[str, Any]:
        return _edge_options(program)

    def write(self, edge: EdgeProgramManager, folder: Path, **config: Any) -> Written:
        if not has_delegates(edge):
            return super().write(edge, folder)
        if self._compiles:
            # From a copy, since to_executorch() changes the program that it is given.
            super().write(copy.deepcopy(edge), folder, extract_delegate_segments=False)
        wiring, models = cut_out_delegates(edge, self.target.soc)
        write_bundle(folder / IR_BUNDLE, wiring, models, self.to_executorch(edge).buffer)
        return Written(IR_BUNDLE, PTE if self._compiles else None, is_delegated=True)

    def recipe(self) -> Recipe:
        return recipe_for(self.target)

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
        return LiteRt("NXP's IR")

    @functools.cached_property
    def _weights(self) -> dict[str, Any]:
        """The partitioner is made before the program is known, and is shown only fake weights."""
        return {}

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


def _edge_options(program: ExportedProgram) -> dict[str, Any]:
    config = EdgeCompileConfig(
        _check_ir_validity=False, _core_aten_ops_exception_list=[*core_aten_ops_exception_list]
    )
    return {"transform_passes": NeutronEdgePassManager(), "compile_config": config}
