"""The Core ML delegate's lowering and reasons. Only a Mac's runtime has it."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import coremltools
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.configs.precisions import FP16, FP32, Precision
from opgap.tasks.backends.base import Backend, Refusals
from opgap.tasks.backends.coreml.target import CoreMlTarget
from opgap.tasks.backends.lowering import Lowering, to_edge_unchecked, unchecked_options
from opgap.tasks.compat import patches
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.host import Host, require_backend
from opgap.tasks.graphs.delegation.traits import Traits
from opgap.tasks.graphs.fusions import NORMS_AND_CLAMPS, Fusions


def make_partitioner(program: ExportedProgram, release: str | None) -> Partitioner:
    """By default Core ML computes in fp16, on whichever processor it chooses."""
    oldest = release and coremltools.target[release]
    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=oldest)
    return CoreMLPartitioner(compile_specs=specs)


class CoreMl(Backend):
    has_int64 = False
    script_needs = "a Mac to run the program"
    target: CoreMlTarget

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        return Traits(edge_options=unchecked_options)

    @staticmethod
    def precision_in(program: bytes, compile_specs: dict[str, bytes]) -> Precision:
        return FP32 if compile_specs.get("model_compute_precision") == b"float32" else FP16

    def lowering(self) -> Lowering:
        return Lowering(
            partitioner=partial(make_partitioner, release=self.target.deployment_target),
            to_edge=to_edge_unchecked,
        )

    def fusions(self) -> Fusions:
        return NORMS_AND_CLAMPS

    def noting_refusals(self, refusals: Refusals) -> AbstractContextManager[object]:
        """Its log does not name the nodes, so each reason is caught as its node is asked about."""

        def ask(is_supported: Any, checker: Any, modules: Any, node: Node) -> bool:
            def note(reason: str) -> None:
                said = " ".join(reason.split()).rstrip(".")
                refusals.reasons.setdefault(node, f"Core ML's partitioner says: {said}")

            with patches.COREML_LOG.replaced(note, on=checker):
                return bool(is_supported(checker, modules, node))

        return patches.COREML_IS_SUPPORTED.around(ask)

    def device(self) -> Device:
        require_backend(self.target.delegate_id, "Core ML only runs on a Mac. Run opgap on one.")
        return Host()
