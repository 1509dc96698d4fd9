"""The OpenVINO delegate's lowering, fusions and reasons."""

import contextlib
import dataclasses
import io
from collections.abc import Collection
from functools import partial
from importlib import metadata
from typing import Any

from executorch.backends.openvino.partitioner import OpenvinoPartitioner
from executorch.backends.openvino.quantizer.quantizer import OpenVINOQuantizer, QuantizationMode
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.configs.precisions import FP32, INT8, Precision
from opgap.tasks.backends.base import Backend, Refusals
from opgap.tasks.backends.lowering import Lowering
from opgap.tasks.backends.openvino.target import OpenVinoTarget
from opgap.tasks.compat import patches
from opgap.tasks.compat.openvino import SevenBitQuantizer
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.contents import delegate_data
from opgap.tasks.devices.host import Host, require_backend
from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.delegation.traits import Traits
from opgap.tasks.graphs.fusions import NORMS_AND_CLAMPS, Fusions
from opgap.tasks.graphs.operators import base_name

_WITH_WEIGHTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_INTEGERS = ("i8", "u8", "i4", "u4")
_DROPPED = ("alias", "clone", "_clone_dim_order")


def make_quantizer(mode: str, weight_bits: int) -> Quantizer:
    kind = SevenBitQuantizer if weight_bits == 7 else OpenVINOQuantizer
    return kind(mode=QuantizationMode(mode))


def convert(prepared: GraphModule) -> Any:
    """OpenVINO's converter only knows a weight by its quantize."""
    return convert_pt2e(prepared, fold_quantize=False)


def make_partitioner(program: ExportedProgram) -> Partitioner:
    return OpenvinoPartitioner([CompileSpec("device", b"CPU")])


class OpenVino(Backend):
    # It makes one operator of a quantize and its dequantize, which gives floats.
    returns_quantized = False
    script_needs = "openvino and nncf"
    partitioner_arguments = "compile_spec"
    target: OpenVinoTarget

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        return Traits(rules=(copies_no_input,), pairs_quantizers=True)

    @staticmethod
    def annotate(quantizer: Any, model: GraphModule, others: Collection[Node]) -> None:
        """It places quantizers by the whole graph, and refuses one that has annotations."""
        own = patches.OPENVINO_IGNORED.value(on=quantizer)
        names = [*own.names, *(node.name for node in others)]
        wider = dataclasses.replace(own, names=names, validate=False)
        with patches.OPENVINO_IGNORED.replaced(wider, on=quantizer):
            quantizer.annotate(model)

    @staticmethod
    def precision_in(program: bytes, compile_specs: dict[str, bytes]) -> Precision:
        """Only OpenVINO can read what it has compiled."""
        import openvino

        device, found = compile_specs.get("device", b"CPU").decode(), set()
        for data in delegate_data(program, OpenVinoTarget.delegate_id):
            # What it cannot load here, it cannot run either.
            with contextlib.suppress(RuntimeError):
                model = openvino.Core().import_model(data, device).get_runtime_model()
                found |= {
                    weight.get_element_type().get_type_name()
                    for it in model.get_ops()
                    if it.get_rt_info()["layerType"].astype(str) in _WITH_WEIGHTS
                    for weight in it.inputs()
                }
        return FP32 if found.isdisjoint(_INTEGERS) else INT8

    def lowering(self) -> Lowering:
        options = self.target.model_dump(include={"mode", "weight_bits"})
        return Lowering(
            quantizer=partial(make_quantizer, **options),
            convert=convert,
            partitioner=make_partitioner,
        )

    def fusions(self) -> Fusions:
        return NORMS_AND_CLAMPS

    def noting_refusals(self, refusals: Refusals) -> contextlib.AbstractContextManager[object]:
        """It prints its reasons, without the nodes."""

        def ask(is_supported: Any, checker: Any, modules: Any, node: Node) -> bool:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                is_taken: bool = is_supported(checker, modules, node)
            if not is_taken:
                said = " ".join(printed.getvalue().split())
                refusals.reasons[node] = f"OpenVINO's partitioner says: {said}"
            return is_taken

        return patches.OPENVINO_IS_SUPPORTED.around(ask)

    def device(self) -> Device:
        require_backend(self.target.delegate_id)
        return Host(f"OpenVINO {metadata.version('openvino')}")


def copies_no_input(node: Node, partition: Partition) -> str | None:
    """OpenVINO's partitioner checks this of its own partitions. It has to hold for pieces too."""
    source = node
    while base_name(source) in _DROPPED and source in partition:
        source = source.all_input_nodes[0]
    if source in partition.inputs and node in partition.outputs:
        return "OpenVINO drops a copy, and its partition would return its own input"
    return None
