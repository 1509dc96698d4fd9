"""QNN's lowering, from the pieces of ExecuTorch's `to_edge_transform_and_lower_to_qnn`."""

from typing import Any

from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.configs.targets import FORWARD
from opgap.tasks.backends.lowering import to_edge
from opgap.tasks.compat.qnn import edge_passes, make_pass_manager


def make_quantizer(soc: str, precision: str, per_channel: bool) -> Quantizer:
    quantizer = QnnQuantizer(soc_model=QcomChipset[soc])
    quantizer.set_default_quant_config(
        QuantDtype[f"use_{precision}"], is_conv_per_channel=per_channel
    )
    return quantizer


def htp_specs(soc: str, use_fp16: bool, dumps: bool) -> Any:
    options = qnn.generate_htp_compiler_spec(use_fp16=use_fp16)
    return qnn.generate_qnn_executorch_compiler_spec(
        QcomChipset[soc], options, dump_intermediate_outputs=dumps
    )


def make_partitioner(program: ExportedProgram, htp: dict[str, Any]) -> Partitioner:
    return QnnPartitioner(htp_specs(**htp))


def own_options(program: ExportedProgram, compiler_specs: Any) -> dict[str, Any]:
    passes = edge_passes(program, compiler_specs)
    return {"transform_passes": passes, "compile_config": qnn.qnn_edge_config()}


def lower_to_qnn(program: Any, partitioner: Any, compiler_specs: Any, **options: Any) -> Any:
    """In place of to_edge_transform_and_lower_to_qnn(), which takes no partitioner."""
    with QnnManagerContext({options.get("method", FORWARD): compiler_specs}):
        program = make_pass_manager().transform_for_export_pipeline(program)
        options |= own_options(program, compiler_specs)
        return to_edge(program, partitioner, **options)


def lower_to_htp(program: Any, partitioner: Any, htp: dict[str, Any], **options: Any) -> Any:
    return lower_to_qnn(program, partitioner, htp_specs(**htp), **options)
