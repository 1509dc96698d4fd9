"""A lowering as a value, and ExecuTorch's plain steps. Nothing here imports torch until it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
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


def with_edge_options(config: Any, options: Any) -> Any:
    """An EdgeCompileConfig, or None for the default, with a target's options set."""
    import torch
    from executorch.exir import EdgeCompileConfig

    def parsed(value: Any) -> Any:
        return value if isinstance(value, bool) else [attrgetter(it)(torch.ops) for it in value]

    changes = {name: parsed(value) for name, value in (options or {}).items()}
    return replace(config or EdgeCompileConfig(), **changes)


def only_program(edge: Any) -> Any:
    """Of an edge program with one method, whatever that is called."""
    return edge.exported_program(min(edge.methods))


def to_edge(
    program: Any, partitioner: Any, edge_options: Any = None, method: str = FORWARD, **options: Any
) -> Any:
    from executorch.exir import to_edge_transform_and_lower

    options["compile_config"] = with_edge_options(options.get("compile_config"), edge_options)
    partitioners = None if partitioner is None else [partitioner]
    return to_edge_transform_and_lower({method: program}, partitioner=partitioners, **options)


def unchecked_options(program: Any) -> dict[str, Any]:
    """For a backend that keeps operators which are not core ATen."""
    from executorch.exir import EdgeCompileConfig

    return {"compile_config": EdgeCompileConfig(_check_ir_validity=False)}


def to_edge_unchecked(program: Any, partitioner: Any, **options: Any) -> Any:
    return to_edge(program, partitioner, **options, **unchecked_options(program))


def to_executorch(
    edge: Any,
    initialize_buffers: bool = False,
    share_mutable_buffers: bool = False,
    config: Any = None,
    **options: Any,
) -> Any:
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    if share_mutable_buffers:
        options["memory_planning_pass"] = MemoryPlanningPass(share_mutable_buffers=True)
    config = replace(config or ExecutorchBackendConfig(), **options)
    if initialize_buffers:
        signatures = (edge.exported_program(name).graph_signature for name in edge.methods)
        buffers = [name for signature in signatures for name in signature.inputs_to_buffers]
        config.passes = [*config.passes, InitializedMutableBufferPass(buffers)]
    return edge.to_executorch(config)


def load(edge: Any, write_program: Callable[[], Any]) -> Any:
    from executorch.runtime import Runtime

    # Second, or XNNPACK finds no CPU features and takes other kernels.
    # isort: split
    import executorch.kernels.quantized  # noqa: F401

    return Runtime.get().load_program(write_program()).load_method(FORWARD).execute


def interpret_delegates(edge: Any, write_program: Callable[[], Any], run: Any) -> Any:
    """Each delegate's outputs come from `run(delegate, inputs)`, and the rest from PyTorch."""
    import torch
    from executorch.exir.delegate import executorch_call_delegate

    class Interpreter(torch.fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is executorch_call_delegate:
                return run(args[0], args[1:])
            return super().call_function(target, args, kwargs)

    if not edge.exported_program().graph.find_nodes(
        op="call_function", target=executorch_call_delegate
    ):
        return load(edge, write_program)
    module = edge.exported_program().module(check_guards=False)

    def copied(value: Any) -> Any:
        """An output may be a buffer, which the next call overwrites."""
        return value.clone() if torch.is_tensor(value) else value

    return lambda inputs: torch.fx.node.map_aggregate(Interpreter(module).run(*inputs), copied)


@dataclass(frozen=True, kw_only=True)
class Lowering:
    """A backend's steps, in their order. The first four are only for a quantized precision."""

    quantize_weights: Step | None = None
    """(module) -> None. It changes the module in place, needs no calibration, and takes the place
    of the next three. With `keeps_float=`, it passes over the nodes for which that is true.
    """

    quantizer: Step | None = None
    """() -> Quantizer"""
    prepare: Step = prepare
    """(module, quantizer) -> the module to calibrate"""
    convert: Step = convert
    """(calibrated module) -> the module to export again"""
    partitioner: Step | None = None
    """(program) -> Partitioner, or a list of several. None without a delegate."""
    to_edge: Step = to_edge
    """(program, partitioner, **options of the plain step) -> EdgeProgramManager"""
    passes: tuple[Step, ...] = ()
    """(edge) -> edge"""
    to_executorch: Step = to_executorch
    """(edge, **options) -> ExecutorchProgramManager"""
    by_method: Mapping[str, "Lowering"] = field(default_factory=dict)
    """For methods whose steps before `to_executorch` are others."""
