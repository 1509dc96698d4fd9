"""Casts a float32 graph to a narrower dtype, for a model that cannot be cast itself."""

import functools
import math
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from opgap.tasks.graphs.saving import export_again

_FLOAT_MAX = torch.finfo(torch.float32).max


def cast_method(dtype: str) -> str:
    return {"float16": "half"}.get(dtype, dtype)


def cast_module(module: torch.nn.Module, dtype: str) -> torch.nn.Module:
    """In place, and by the method that a model may override."""
    cast: torch.nn.Module = getattr(module, cast_method(dtype))()
    return cast


def cast_graph(program: ExportedProgram, dtype: str, example: tuple[Any, ...]) -> ExportedProgram:
    module, narrow = cast_module(program.module(check_guards=False), dtype), getattr(torch, dtype)
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            if node.op == "get_attr":
                _cast_constant(part, str(node.target), narrow)
            node.args = map_aggregate(node.args, partial(_cast_argument, narrow))
            node.kwargs = map_aggregate(node.kwargs, partial(_cast_argument, narrow))
        part.recompile()
    return export_again(module, program, example)


def _cast_constant(module: GraphModule, path: str, dtype: torch.dtype) -> None:
    """`.half()` skips tensors that are neither parameters nor buffers."""
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, module)
    value = getattr(owner, name)
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
        setattr(owner, name, value.to(dtype))


def _cast_argument(dtype: torch.dtype, value: Any) -> Any:
    if value is torch.float32:
        return dtype
    # Attention masks are filled with finfo(dtype).min.
    if isinstance(value, float) and abs(value) == _FLOAT_MAX:
        return math.copysign(torch.finfo(dtype).max, value)
    return value
