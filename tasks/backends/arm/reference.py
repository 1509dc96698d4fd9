"""TOSA graphs on Arm's reference model."""

import copy
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from typing import Any

import torch
import tosa_reference_model
from executorch.backends.arm.tosa.backend import TOSABackend

from opgap.tasks.backends.lowering import interpret_delegates
from opgap.tasks.compat.arm import tosa_for_vela
from opgap.tasks.devices.bundles import Interpreted, IrDevice, IrPartition
from opgap.tasks.devices.host import Host


class ReferenceModel(IrDevice):
    suffix = ".tosa"

    def describe(self) -> str:
        return Host(f"TOSA's reference model {metadata.version('tosa-tools')}").describe()

    def load(self, model: bytes, partition: IrPartition) -> Interpreted:
        return partial(
            run_tosa,
            model,
            orders=[port.dim_order for port in partition.inputs],
            outputs={port.index: (port.shape, port.dim_order) for port in partition.outputs},
        )


def run_tosa(
    graph: bytes,
    inputs: Sequence[torch.Tensor],
    orders: Sequence[Sequence[int]],
    outputs: dict[int, tuple[Sequence[int], Sequence[int]]],
) -> list[torch.Tensor]:
    """Its tensors are as they lie in memory. `outputs` has the shape and dim order of each."""
    given = [it.permute([*order]).contiguous() for it, order in zip(inputs, orders, strict=True)]
    arrays, status = tosa_reference_model.run(
        graph, [it.detach().numpy() for it in given], initialize_variable_tensor_from_numpy=True
    )
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"TOSA's reference model refuses the backend's graph: {status.name}.")
    results = []
    for index, (shape, order) in outputs.items():
        in_memory = torch.from_numpy(arrays[index]).reshape([shape[axis] for axis in order])
        results.append(in_memory.permute([order.index(axis) for axis in range(len(order))]))
    return results


def tosa_of(delegate: Any) -> bytes:
    """For Ethos-U, the graph that Vela was given."""
    if delegate.backend_id == TOSABackend.__name__:
        return bytes(delegate.processed_bytes)
    return tosa_for_vela(copy.deepcopy(delegate.original_module), delegate.compile_specs)


def interpret(edge: Any, write_program: Any) -> Any:
    """Runs each delegate's TOSA graph on the reference model, and the rest in PyTorch."""

    def run(delegate: Any, inputs: Any) -> Any:
        module = delegate.original_module
        values = {node.name: node.meta.get("val") for node in module.graph.nodes}
        orders = [values[name].dim_order() for name in module.graph_signature.user_inputs]
        wanted = [values[name] for name in module.graph_signature.user_outputs]
        layouts = {index: (it.shape, it.dim_order()) for index, it in enumerate(wanted)}
        results = run_tosa(tosa_of(delegate), inputs, orders, layouts)
        return [result.to(it.dtype) for result, it in zip(results, wanted, strict=True)]

    return interpret_delegates(edge, write_program, run)
