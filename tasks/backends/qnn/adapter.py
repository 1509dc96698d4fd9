"""The QNN delegate's lowering, fusions, reasons and emulator."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from executorch.backends.qualcomm.partition import qnn_partitioner
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.backends.qualcomm.utils.constants import QCOM_QNN_COMPILE_SPEC
from executorch.backends.qualcomm.utils.utils import get_qnn_context_binary_alignment
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.configs.precisions import FP16, INT8, Precision
from opgap.tasks.backends.base import Backend, Purpose, Refusals
from opgap.tasks.backends.lowering import Lowering, to_executorch
from opgap.tasks.backends.qnn import steps
from opgap.tasks.backends.qnn.native import noting_native_tensors
from opgap.tasks.backends.qnn.target import QnnTarget
from opgap.tasks.compat import patches
from opgap.tasks.compat.qnn import note_processors_vendor, sdk_build_id
from opgap.tasks.compat.shortcuts.switch import why_no_shortcuts
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.host import Host
from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.delegation.traits import Traits
from opgap.tasks.graphs.fusions import NORMS_AND_CLAMPS, Fusions
from opgap.tasks.graphs.operators import call_nodes, is_helper
from opgap.tasks.graphs.tags import DELEGATION_TAG

_REASONS = {
    "False": "the HTP rejects it with these shapes, types or arguments",
    "No node visitor, unsupported": "QNN has no builder for this operator",
}


class Qnn(Backend):
    has_int64 = False
    script_needs = "a QNN SDK in QNN_SDK_ROOT, or else onnxruntime-qnn"
    with_own_partitioner = steps.lower_to_qnn
    partitioner_arguments = "compiler_specs"
    target: QnnTarget

    def __init__(self, target: QnnTarget, purpose: Purpose, is_dynamic: bool) -> None:
        super().__init__(target, purpose, is_dynamic)
        if not why_no_shortcuts():
            note_processors_vendor()

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        specs = partitioner.compiler_specs_snapshot
        return Traits(
            rules=(has_runtime_input,),
            edge_options=partial(steps.own_options, compiler_specs=specs),
        )

    @staticmethod
    def precision_in(program: bytes, compile_specs: dict[str, bytes]) -> Precision:
        options = flatbuffer_to_option(compile_specs[QCOM_QNN_COMPILE_SPEC]).backend_options
        return INT8 if options.htp_options and not options.htp_options.precision else FP16

    def lowering(self) -> Lowering:
        target, dumps = self.target, self.purpose == "recorded"
        options = {it: getattr(target, it) for it in ("soc", "precision", "per_channel")}
        htp = {"soc": target.soc, "use_fp16": not target.is_quantized, "dumps": dumps}
        return Lowering(
            quantizer=partial(steps.make_quantizer, **options),
            partitioner=partial(steps.make_partitioner, htp=htp),
            to_edge=partial(steps.lower_to_htp, htp=htp),
            # As in Qualcomm's own scripts, so that each context binary is aligned in the file.
            to_executorch=partial(
                to_executorch, segment_alignment=get_qnn_context_binary_alignment()
            ),
        )

    def to_edge(self, program: ExportedProgram, partitioner: Any) -> EdgeProgramManager:
        with noting_native_tensors(self.natives):
            return super().to_edge(program, partitioner)

    def fusions(self) -> Fusions:
        return NORMS_AND_CLAMPS

    @contextlib.contextmanager
    def noting_refusals(self, refusals: Refusals) -> Iterator[None]:
        """Its log does not name the nodes, so each reason is caught as its node is asked about."""
        reasons, logged = refusals.reasons, list[str]()

        def note(record: logging.LogRecord) -> bool:
            logged.append(record.getMessage().partition(" | ")[2])
            return record.levelno > logging.INFO

        def ask(is_supported: Any, checker: Any, modules: Any, node: Node) -> bool:
            logged.clear()
            if is_supported(checker, modules, node):
                return True
            said = logged[-1] if logged else "Skipped, it is on the list of unsupported operators"
            reasons[node] = _REASONS.get(said, f"QNN's partitioner says: {said}")
            return False

        qnn_partitioner.logger.addFilter(note)
        try:
            with patches.QNN_IS_SUPPORTED.around(ask):
                yield
        finally:
            qnn_partitioner.logger.removeFilter(note)
        for node in call_nodes(refusals.program.graph_module):
            if not (is_helper(node) or DELEGATION_TAG in node.meta):
                reasons.setdefault(node, "its partition would read nothing at run time")

    def device(self) -> Device:
        """With Qualcomm's x86 libraries loaded, the wheel's own runtime calls the emulator."""
        soc = "the program's own SoC" if self.target.lowered_by else self.target.soc
        return Host(f"QNN {sdk_build_id()} HTP emulator for {soc}", "emulator")


def has_runtime_input(node: Node, partition: Partition) -> str | None:
    """QNN's partitioner checks this of its own partitions. It has to hold for their pieces too."""
    return None if partition.inputs else "the HTP refuses a partition that reads only constants"
