"""Casts a float32 graph to fp16, for a model whose own `.half()` is not to be had."""

import functools
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from opgap.tasks.graphs.saving import export_again

_FLOAT_MAX = torch.finfo(torch.float32).max
_HALF_MAX = torch.finfo(torch.float16).max


def cast_to_half(program: ExportedProgram, example: tuple[Any, ...]) -> ExportedProgram:
    module = program.module(check_guards=False).half()
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            if node.op == "get_attr":
                _cast_constant(part, str(node.target))
            node.args = map_aggregate(node.args, _cast_argument)
            node.kwargs = map_aggregate(node.kwargs, _cast_argument)
        part.recompile()
    return export_again(module, program, example)


def _cast_constant(module: GraphModule, path: str) -> None:
    """`.half()` skips tensors that are neither parameters nor buffers."""
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, module)
    value = getattr(owner, name)
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
        setattr(owner, name, value.half())


def _cast_argument(value: Any) -> Any:
    if value is torch.float32:
        return torch.float16
    # Attention masks are filled with finfo(dtype).min.
    if isinstance(value, float) and abs(value) == _FLOAT_MAX:
        return _HALF_MAX if value > 0 else -_HALF_MAX
    return value
