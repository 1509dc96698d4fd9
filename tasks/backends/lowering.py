"""A lowering as a value, and ExecuTorch's plain steps. Nothing here imports torch until it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opgap.configs.targets import FORWARD

Step = Callable[..., Any]
"""A top-level function, or a `functools.partial` of one with literal keywords.

opgap calls it for each program, and copies its source into repro scripts, with whatever it uses.
"""


def prepare(module: Any, quantizer: Any) -> Any:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    return prepare_pt2e(module, quantizer)


def convert(prepared: Any) -> Any:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    return convert_pt2e(prepared)


def to_edge(program: Any, partitioner: Any, **options: Any) -> Any:
    from executorch.exir import to_edge_transform_and_lower

    partitioners = None if partitioner is None else [partitioner]
    return to_edge_transform_and_lower(program, partitioner=partitioners, **options)


def to_executorch(edge: Any, initialize_buffers: bool = False, **config: Any) -> Any:
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    if initialize_buffers:
        buffers = list(edge.exported_program().graph_signature.inputs_to_buffers)
        config["passes"] = [InitializedMutableBufferPass(buffers)]
    return edge.to_executorch(ExecutorchBackendConfig(**config))


def load(edge: Any, write_program: Callable[[], Any]) -> Any:
    import executorch.kernels.quantized  # noqa: F401
    from executorch.runtime import Runtime

    return Runtime.get().load_program(write_program()).load_method(FORWARD).execute


@dataclass(frozen=True, kw_only=True)
class Lowering:
    """A backend's steps, in their order. The first three are only for a quantized precision."""

    quantizer: Step | None = None
    """() -> Quantizer"""
    prepare: Step = prepare
    """(module, quantizer) -> the module to calibrate"""
    convert: Step = convert
    """(calibrated module) -> the module to export again"""
    partitioner: Step | None = None
    """(program) -> Partitioner. None without a delegate."""
    to_edge: Step = to_edge
    """(program, partitioner, **options of to_edge_transform_and_lower) -> EdgeProgramManager"""
    passes: tuple[Step, ...] = ()
    """(edge) -> edge"""
    to_executorch: Step = to_executorch
    """(edge, **options) -> ExecutorchProgramManager"""
