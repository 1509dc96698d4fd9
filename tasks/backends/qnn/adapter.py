"""The QNN delegate, from the pieces of ExecuTorch's `to_edge_transform_and_lower_to_qnn`."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.partition import qnn_partitioner
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import qnn_sdk_setup
from executorch.backends.qualcomm.utils.check_qnn_version import get_sdk_build_id
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.backends.qualcomm.utils.utils import (
    generate_htp_compiler_spec,
    generate_qnn_executorch_compiler_spec,
    qnn_edge_config,
)
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.configs.targets import QnnTarget
from opgap.tasks.backends.base import Backend, Purpose
from opgap.tasks.backends.qnn.native import noting_native_tensors
from opgap.tasks.backends.qnn.recipe import recipe_for
from opgap.tasks.backends.recipe import Recipe
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.host import Host
from opgap.tasks.graphs.fusions import NORMS_AND_CLAMPS, Fusions
from opgap.tasks.graphs.operators import call_nodes, is_helper
from opgap.tasks.partition.context.partition import Partition
from opgap.tasks.partition.context.tagging import DELEGATION_TAG
from opgap.tasks.partition.context.traits import Traits

_REASONS = {
    "False": "the HTP rejects it with these shapes, types or arguments",
    "No node visitor, unsupported": "QNN has no builder for this operator",
}


class Qnn(Backend):
    title = "QNN"
    cpu_title = "An edge pass of QNN's, or else ExecuTorch's portable kernel,"
    has_int64 = False
    how_to_keep_in_float = (
        "Try qnn-16a8w, calibrate on more typical samples, or give the worst layers more bits with"
        " QnnQuantizer.set_submodule_qconfig_list()."
    )
    target: QnnTarget

    def __init__(self, target: QnnTarget, purpose: Purpose, is_dynamic: bool) -> None:
        super().__init__(target, purpose, is_dynamic)
        with contextlib.suppress(OSError):
            # ExecuTorch would take over a second, in every worker, to find this out.
            qnn_sdk_setup._vendor_is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        specs = partitioner.compiler_specs_snapshot
        return Traits(
            rules=(has_runtime_input,), edge_options=functools.partial(_edge_options, specs)
        )

    def partitioner_code(self) -> str:
        return "QnnPartitioner(compiler_specs)"

    def quantizer(self) -> Quantizer:
        quantizer = QnnQuantizer(soc_model=QcomChipset[self.target.soc])
        quantizer.set_default_quant_config(
            QuantDtype[f"use_{self.target.precision}"], is_conv_per_channel=self.target.per_channel
        )
        return quantizer

    def partitioner(self) -> Partitioner:
        return qnn_partitioner.QnnPartitioner(self._specs)

    def rewrite(self, program: ExportedProgram) -> ExportedProgram:
        rewritten: ExportedProgram
        rewritten = get_qnn_pass_manager_cls()().transform_for_export_pipeline(program)
        return rewritten

    def edge_options(self, program: ExportedProgram) -> dict[str, Any]:
        return _edge_options(self._specs, program)

    def to_edge(
        self, program: ExportedProgram, partitioner: Partitioner | None
    ) -> EdgeProgramManager:
        with QnnManagerContext({"forward": self._specs}), noting_native_tensors(self.natives):
            return super().to_edge(program, partitioner)

    def recipe(self) -> Recipe:
        return recipe_for(self.target)

    def fusions(self) -> Fusions:
        return NORMS_AND_CLAMPS

    @contextlib.contextmanager
    def refusals(
        self, partitioner: Partitioner, program: ExportedProgram
    ) -> Iterator[dict[Node, str]]:
        """Its log does not name the nodes, so each reason is caught as its node is asked about."""
        reasons: dict[Node, str] = {}
        logged: list[str] = []
        is_supported = qnn_partitioner.QnnOperatorSupport.is_node_supported

        def note(record: logging.LogRecord) -> bool:
            logged.append(record.getMessage().partition(" | ")[2])
            return record.levelno > logging.INFO

        def ask(checker: Any, modules: Any, node: Node) -> bool:
            logged.clear()
            if is_supported(checker, modules, node):
                return True
            said = logged[-1] if logged else "Skipped, it is on the list of unsupported operators"
            reasons[node] = _REASONS.get(said, f"QNN's partitioner says: {said}")
            return False

        qnn_partitioner.logger.addFilter(note)
        try:
            with patch.object(qnn_partitioner.QnnOperatorSupport, "is_node_supported", ask):
                yield reasons
        finally:
            qnn_partitioner.logger.removeFilter(note)
        for node in call_nodes(program.graph_module):
            if not (is_helper(node) or DELEGATION_TAG in node.meta):
                reasons.setdefault(node, "its partition would read nothing at run time")

    def device(self) -> Device:
        return _Emulator(self.target.soc)

    @functools.cached_property
    def _specs(self) -> Any:
        return generate_qnn_executorch_compiler_spec(
            QcomChipset[self.target.soc],
            generate_htp_compiler_spec(use_fp16=not self.target.is_quantized),
            dump_intermediate_outputs=self.purpose == "recorded",
        )


class _Emulator(Host):
    """With Qualcomm's x86 libraries loaded, the wheel's own runtime calls the emulator."""

    ran_on = "emulator"

    def __init__(self, soc: str) -> None:
        self._soc = soc

    def describe(self) -> str:
        return f"QNN {get_sdk_build_id()} HTP emulator for {self._soc}, {super().describe()}"


def has_runtime_input(node: Node, partition: Partition) -> str | None:
    """QNN's partitioner checks this of its own partitions. It has to hold for their pieces too."""
    return None if partition.inputs else "the HTP refuses a partition that reads only constants"


def _edge_options(specs: Any, program: ExportedProgram) -> dict[str, Any]:
    passes = get_qnn_pass_manager_cls()().get_to_edge_transform_passes(
        program, compiler_specs=specs
    )
    return {"transform_passes": passes, "compile_config": qnn_edge_config()}
