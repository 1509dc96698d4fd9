"""Neutron's lowering, by ExecuTorch's own recipe for it, and how a script runs its IR."""

import contextlib
import copy
from typing import Any

from executorch.backends.nxp import nxp_backend
from executorch.backends.nxp.backend.edge_program_converter import EdgeProgramToIRConverter
from executorch.backends.nxp.backend.neutron_target_spec import NeutronTargetSpec
from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager
from executorch.backends.nxp.edge_passes.remove_additional_quantize_dequantize_nodes_pass import (
    RemoveAdditionalQDQClustersPass,
)
from executorch.backends.nxp.neutron_partitioner import NeutronPartitioner
from executorch.backends.nxp.quantizer.neutron_quantizer import NeutronQuantizer
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.tasks.backends.lowering import interpret_delegates, to_edge
from opgap.tasks.backends.nxp.litert import invoke, load_ir
from opgap.tasks.compat.nxp import replace_integer_observers, without_compiler


def make_quantizer(soc: str) -> Quantizer:
    return NeutronQuantizer(NeutronTargetSpec(soc))


def prepare(module: GraphModule, quantizer: Quantizer) -> Any:
    prepared = prepare_pt2e(module, quantizer)
    replace_integer_observers(prepared)
    return prepared


def make_partitioner(program: ExportedProgram, soc: str) -> Partitioner:
    """It needs the weights now, since it is later shown only fake ones."""
    return NeutronPartitioner(
        nxp_backend.generate_neutron_compile_spec(soc),
        NeutronTargetSpec(soc),
        post_quantization_state_dict=dict(program.state_dict),
        preserve_ops=nxp_backend.default_preserve_ops,
    )


def own_options(program: ExportedProgram) -> dict[str, Any]:
    whole = [*nxp_backend.core_aten_ops_exception_list]
    config = EdgeCompileConfig(_check_ir_validity=False, _core_aten_ops_exception_list=whole)
    return {"transform_passes": NeutronEdgePassManager(), "compile_config": config}


def lower_to_neutron(program: Any, partitioner: Any, compiles: bool, **options: Any) -> Any:
    with contextlib.nullcontext() if compiles else without_compiler():
        return to_edge(program, partitioner, **options, **own_options(program))


def remove_added_conversions(edge: EdgeProgramManager) -> Any:
    return edge.transform(NeutronEdgePassManager([RemoveAdditionalQDQClustersPass()]))


def convert_to_ir(partition: ExportedProgram, soc: str) -> tuple[bytes, set[str]]:
    """Also the names of the inputs and outputs that have axis 1 last there."""
    model, formats, _ = EdgeProgramToIRConverter().convert_program(
        copy.deepcopy(partition), neutron_target_spec=NeutronTargetSpec(soc)
    )
    named = (pair for side in formats.values() for pair in side.items())
    return model, {name for name, it in named if getattr(it, "name", "") == "CHANNELS_LAST"}


def interpret(edge: EdgeProgramManager, write_program: Any, soc: str) -> Any:
    """Runs each delegate as NXP's IR on LiteRT's reference kernels, and the rest in PyTorch."""

    def run(delegate: Any, inputs: Any) -> Any:
        model, channels_last = convert_to_ir(delegate.original_module, soc)
        names = delegate.original_module.graph_signature
        named = dict(zip(names.user_inputs, inputs, strict=True))
        return invoke(load_ir(model), named, names.user_outputs, channels_last)

    return interpret_delegates(edge, write_program, run)
