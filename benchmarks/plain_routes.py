"""Each backend's documented steps, and a way to run what they make. Nothing here uses opgap."""

import csv
import os
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from executorch import exir
from executorch.exir.delegate import executorch_call_delegate
from executorch.runtime import Runtime

from benchmarks.on_arm_plainly import load_on_arm

# After the runtime, or XNNPACK takes other kernels.
# isort: split
import executorch.kernels.quantized  # noqa: F401

Run = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class Route:
    folds_weights = True

    def __init__(self, is_quantized: bool) -> None:
        self.is_quantized = is_quantized
        self.facts: dict[str, Any] = {}

    def quantizer(self) -> Any:
        raise NotImplementedError

    def partitioner(self) -> Any:
        raise NotImplementedError

    def lower(self, program: Any) -> Run | None:
        """None if nothing here can run it."""
        checks = exir.EdgeCompileConfig(_check_ir_validity=isinstance(self, Xnnpack | OpenVino))
        edge = exir.to_edge_transform_and_lower(
            program, partitioner=[self.partitioner()], compile_config=checks
        )
        graph = edge.exported_program().graph
        calls = graph.find_nodes(op="call_function", target=executorch_call_delegate)
        self.facts["partitions"] = len(calls)
        return self.load(edge)

    def load(self, edge: Any) -> Run | None:
        program = Runtime.get().load_program(edge.to_executorch().buffer)
        run: Run = program.load_method("forward").execute
        return run


class Xnnpack(Route):
    def quantizer(self) -> Any:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer

        config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
        return xnnpack_quantizer.XNNPACKQuantizer().set_global(config)

    def partitioner(self) -> Any:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return XnnpackPartitioner()


class XnnpackOnArm(Xnnpack):
    def load(self, edge: Any) -> Run:
        return load_on_arm(edge.to_executorch().buffer)


class OpenVino(Route):
    folds_weights = False

    def quantizer(self) -> Any:
        from executorch.backends.openvino import OpenVINOQuantizer

        return OpenVINOQuantizer()

    def partitioner(self) -> Any:
        from executorch.backends.openvino import OpenvinoPartitioner
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        return OpenvinoPartitioner([CompileSpec("device", b"CPU")])


class CoreMl(Route):
    def partitioner(self) -> Any:
        from executorch.backends.apple.coreml.partition import CoreMLPartitioner

        return CoreMLPartitioner()

    def load(self, edge: Any) -> None:
        edge.to_executorch()


class Arm(Route):
    def compile_spec(self) -> Any:
        raise NotImplementedError

    @property
    def profile(self) -> str:
        return "TOSA-1.0+INT" if self.is_quantized else "TOSA-1.0+FP"

    def quantizer(self) -> Any:
        from executorch.backends.arm.quantizer import get_symmetric_quantization_config
        from executorch.backends.arm.util._factory import create_quantizer

        return create_quantizer(self.compile_spec()).set_global(get_symmetric_quantization_config())

    def partitioner(self) -> Any:
        from executorch.backends.arm.util._factory import create_partitioner

        return create_partitioner(self.compile_spec())


class Vgf(Arm):
    def compile_spec(self) -> Any:
        from executorch.backends.arm.vgf import VgfCompileSpec

        return VgfCompileSpec(self.profile)


class Tosa(Arm):
    """For a model with one partition, whose tensors are contiguous."""

    def __init__(self, is_quantized: bool) -> None:
        super().__init__(is_quantized)
        self.dumps = tempfile.TemporaryDirectory()

    def compile_spec(self) -> Any:
        from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

        return TosaCompileSpec(self.profile).dump_intermediate_artifacts_to(self.dumps.name)

    def load(self, edge: Any) -> Run:
        import tosa_reference_model

        (file,) = Path(self.dumps.name).glob("output_*.tosa")
        graph = file.read_bytes()

        class OnReferenceModel(torch.fx.Interpreter):
            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                if target is not executorch_call_delegate:
                    return super().call_function(target, args, kwargs)
                arrays, _ = tosa_reference_model.run(graph, [it.numpy() for it in args[1:]])
                return [*map(torch.from_numpy, arrays)]

        module = edge.exported_program().module(check_guards=False)
        return lambda inputs: OnReferenceModel(module).run(*inputs, enable_io_processing=False)


class EthosU(Tosa):
    def compile_spec(self) -> Any:
        from executorch.backends.arm.ethosu import EthosUCompileSpec

        return EthosUCompileSpec("ethos-u55-128").dump_intermediate_artifacts_to(self.dumps.name)

    def load(self, edge: Any) -> Run:
        (summary,) = Path(self.dumps.name).rglob("*_summary_*.csv")
        (row,) = csv.DictReader(summary.read_text().splitlines())
        self.facts["cycles"] = round(float(row["cycles_total"]))
        return super().load(edge)


ROUTES: dict[str, type[Route]] = {
    it.__name__.lower(): it for it in (Xnnpack, OpenVino, CoreMl, Vgf, Tosa, EthosU)
}


def environment() -> dict[str, str]:
    """For a process that takes these routes. Arm's guide has a user set most of them."""
    variables = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    if (package := find_spec("emulation_layer")) and package.origin:
        layer = Path(package.origin).parent / "deploy"
        prefix = os.environ.get("VK_DRIVER_FILES", "").partition("/share/")[0]
        variables |= {
            "LD_LIBRARY_PATH": f"{layer}/lib:{prefix}/lib",
            "VK_LAYER_PATH": str(layer / "share/vulkan/explicit_layer.d"),
            "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
        }
    return variables
