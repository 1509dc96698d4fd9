"""What Arm's backends share, and the one whose delegates are plain TOSA graphs."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

import torch
from executorch.backends.cortex_m.quantizer.pattern_matcher import PatternMatcher
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opgap.configs.precisions import FP32, INT8, Precision
from opgap.tasks.backends.arm import reference, steps
from opgap.tasks.backends.arm.targets import ArmTarget
from opgap.tasks.backends.base import Backend, Refusals
from opgap.tasks.backends.bundling import IrBackend
from opgap.tasks.backends.lowering import (
    Lowering,
    Step,
    to_edge_unchecked,
    to_executorch,
    unchecked_options,
)
from opgap.tasks.compat import patches
from opgap.tasks.compat.arm import is_computation_free
from opgap.tasks.compat.edge_dialect import edge_ops
from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.delegation.traits import Traits
from opgap.tasks.graphs.fusions import Fusions, is_convolution
from opgap.tasks.graphs.operators import call_nodes, is_batch_norm, is_quantization, op_name

_CORTEX_M = "cortex_m."
# They differ from ExecuTorch's own only in the library that has their kernels.
_HAVE_PLAIN_KERNELS = ("quantize_per_tensor.default", "dequantize_per_tensor.default")


class Arm(Backend):
    has_int64 = False
    partitioner_arguments = "compile_spec"
    compile_spec_class: ClassVar[str]
    """As module:class, below executorch.backends.arm."""
    target: ArmTarget

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        borders = () if partitioner.tosa_spec.support_float() else (has_integer_borders,)
        return Traits(rules=(survives_lowering, *borders), edge_options=unchecked_options)

    @staticmethod
    def annotate(quantizer: Any, model: GraphModule, others: Collection[Node]) -> None:
        """It has a mark of its own for what is taken."""
        key = PatternMatcher.Q_PATTERN_MATCHED_KEY
        hidden = [node for node in others if key not in node.meta]
        for node in hidden:
            node.meta[key] = True
        Backend.annotate(quantizer, model, others)
        for node in hidden:
            del node.meta[key]

    @staticmethod
    def precision_in(program: bytes, compile_specs: dict[str, bytes]) -> Precision:
        return FP32 if b"+FP" in compile_specs.get("tosa_spec", b"+FP") else INT8

    def lowering(self) -> Lowering:
        spec = {"kind": self.compile_spec_class, "options": self.target.compile_options}
        options = self.target.model_dump(include={"per_channel", "activations"})
        return Lowering(
            quantizer=partial(steps.make_quantizer, spec=spec, **options),
            partitioner=partial(steps.make_partitioner, spec=spec),
            to_edge=to_edge_unchecked,
            # Arm's runtimes read a delegate from the program itself.
            to_executorch=partial(to_executorch, extract_delegate_segments=False),
        )

    def fusions(self) -> Fusions:
        return Fusions(_has_no_quantize if self.target.is_quantized else _is_folded)

    def noting_refusals(self, refusals: Refusals) -> AbstractContextManager[object]:
        def note(reporter: Any, node: Node, reason: str) -> None:
            said = " ".join(reason.split()).rstrip(".")
            refusals.reasons.setdefault(node, f"Arm's partitioner says: {said}")

        return patches.ARM_REJECT.replaced(note)


class Tosa(Arm, IrBackend):
    script_needs = "tosa-tools"
    compile_spec_class = "tosa.compile_spec:TosaCompileSpec"
    interpreter = reference.ReferenceModel

    def ir_of(self, delegate: LoweredBackendModule) -> tuple[bytes, Collection[str]]:
        return delegate.processed_bytes, ()

    def obstacles(self, program: ExportedProgram) -> Iterator[str]:
        yield from super().obstacles(program)
        for name in _cortex_m_nodes(program).values():
            if name not in _HAVE_PLAIN_KERNELS:
                yield f"the program has {_CORTEX_M}{name}, which only a Cortex-M can run"

    def write_rest(self, edge: EdgeProgramManager, **config: Any) -> bytes:
        for program in map(edge.exported_program, edge.methods):
            for node, name in _cortex_m_nodes(program).items():
                packet = getattr(edge_ops.edge.quantized_decomposed, name.split(".")[0])
                node.target = packet.default
            program.graph_module.recompile()
        return super().write_rest(edge, **config)

    def script_loader(self) -> Step:
        return reference.interpret


def survives_lowering(node: Node, partition: Partition) -> str | None:
    """Arm's partitioner checks this of its own partitions. It has to hold for their pieces too."""
    if not is_computation_free(partition.nodes):
        return None
    return "Arm's passes remove every operator of its partition"


def has_integer_borders(node: Node, partition: Partition) -> str | None:
    """Without TOSA's float profile, an operator only works between its quantizers."""
    reads_float = any(_is_float(it) and it in partition.inputs for it in node.all_input_nodes)
    if reads_float or (_is_float(node) and node in partition.outputs):
        return "a float tensor would cross the border of an integer partition"
    return None


def _cortex_m_nodes(program: ExportedProgram) -> dict[Node, str]:
    names = {node: op_name(node) for node in call_nodes(program.graph_module)}
    return {
        node: it.removeprefix(_CORTEX_M) for node, it in names.items() if it.startswith(_CORTEX_M)
    }


def _is_float(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _has_no_quantize(operator: Node, reader: Node) -> bool:
    return _is_float(operator) and not is_quantization(reader)


def _is_folded(operator: Node, reader: Node) -> bool:
    return is_convolution(operator) and is_batch_norm(reader)
