"""Reads each delegate back, and checks what it takes and returns against its call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from executorch.backends.vulkan.serialization import vulkan_graph_schema as vulkan
from executorch.backends.vulkan.serialization.vulkan_graph_serialize import (
    extract_vk_flatbuffer,
    flatbuffer_to_vk_graph,
)
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from opgap.configs.errors import OpgapError
from opgap.tasks.graphs.tensors import dtype_name

# The runtime converts between these on its way in and out.
_NARROWED = {"int64": "int32", "float64": "float32"}
_MOST_OPERATORS_NAMED = 8


class BorderMismatch(OpgapError):
    """A delegate would read or write other values than the program gives it."""


@dataclass(frozen=True)
class Delegate:
    graph: vulkan.VkGraph
    arguments: list[Any]
    """The program's values at the call: the inputs, then the outputs."""

    @property
    def inputs(self) -> list[Any]:
        return [self.graph.values[index].value for index in self.graph.input_ids]

    @property
    def outputs(self) -> list[Any]:
        return [self.graph.values[index].value for index in self.graph.output_ids]

    def mismatches(self) -> Iterator[str]:
        declared = [
            (f"{side} {index}", value)
            for side, values in (("input", self.inputs), ("output", self.outputs))
            for index, value in enumerate(values)
        ]
        if len(declared) != len(self.arguments):
            yield (
                f"it has {len(self.inputs)} input(s) and {len(self.outputs)} output(s), and is"
                f" called with {len(self.arguments)} value(s)"
            )
            return
        for (place, inside), outside in zip(declared, self.arguments, strict=True):
            if not _agree(inside, outside):
                yield f"{place} is {_describe(inside)} inside, and {_describe(outside)} outside"


def read_delegates(program: schema.Program) -> Iterator[Delegate]:
    plan = program.execution_plan[0]
    for instruction in plan.chains[0].instructions:
        if isinstance(call := instruction.instr_args, schema.DelegateCall):
            index = plan.delegates[call.delegate_index].processed.index
            blob = program.backend_delegate_data[index]
            graph = flatbuffer_to_vk_graph(extract_vk_flatbuffer(bytes(blob.data)))
            yield Delegate(graph, [plan.values[it].val for it in call.args])


def check_delegates(program: schema.Program) -> None:
    for number, delegate in enumerate(read_delegates(program)):
        if problem := next(delegate.mismatches(), None):
            names = dict.fromkeys(step.name for step in delegate.graph.chain)
            own = [name for name in names if "prepack" not in name][:_MOST_OPERATORS_NAMED]
            raise BorderMismatch(
                f"Vulkan delegate {number} does not match its call: {problem}. It would fail or"
                f" misread memory at run time. It holds {', '.join(own)}."
            )


def _agree(inside: Any, outside: Any) -> bool:
    if not isinstance(outside, schema.Tensor):
        return isinstance(inside, vulkan.SymInt) and isinstance(outside, schema.Int)
    dtype = _dtype(outside)
    if isinstance(inside, vulkan.SymInt):
        return dtype in ("int32", "int64") and all(size == 1 for size in outside.sizes)
    return (
        isinstance(inside, vulkan.VkTensor)
        and _dtype(inside) in (dtype, _NARROWED.get(dtype))
        and list(inside.dims) == list(outside.sizes)
    )


def _dtype(tensor: Any) -> str:
    """As it crosses the border, which in fp16 is not as the shaders hold it."""
    if isinstance(tensor, schema.Tensor):
        return dtype_name(get_scalar_type(tensor.scalar_type))
    is_staged = tensor.staging_datatype != vulkan.VkDataType.UNSET
    return str((tensor.staging_datatype if is_staged else tensor.datatype).name.lower())


def _describe(value: Any) -> str:
    if isinstance(value, vulkan.VkTensor | schema.Tensor):
        shape = value.sizes if isinstance(value, schema.Tensor) else value.dims
        return f"{_dtype(value)} {list(shape)}"
    return type(value).__name__
