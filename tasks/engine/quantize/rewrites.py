"""Other ways to compute the same operator, for a kernel that is wrong or missing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opgap.configs.errors import SettingError
from opgap.configs.overrides import REWRITES
from opgap.tasks.compat.pytorch import decomposition_table, pytree, schema_of
from opgap.tasks.graphs.operators import arguments, base_name, call_nodes, is_getitem, op_name
from opgap.tasks.graphs.tags import ORIGIN, RESULT, get_tag, set_tag

Function = Callable[..., Any]


def rewrite(module: GraphModule, chosen: Callable[[Node], bool], way: str) -> None:
    """Changes `program.module()` in place. Quantize or export it afterwards."""
    if way not in REWRITES:
        raise SettingError(f"There is no rewrite '{way}'. Choose from: {', '.join(REWRITES)}.")
    nodes = [node for node in call_nodes(module) if not is_getitem(node) and chosen(node)]
    found = {node: function for node in nodes if (function := _WAYS[way](node))}
    if nodes and not found:
        raise SettingError(f"'{way}' does not apply to {op_name(nodes[0])}. Try another rewrite.")
    for node, function in found.items():
        if not any(map(is_getitem, node.users)) and get_tag(node, ORIGIN) is not None:
            set_tag(node, RESULT, [get_tag(node, ORIGIN), 0])
        node.target = _named(function)
    for part in module.modules():
        if isinstance(part, GraphModule):
            part.recompile()


def _named(function: Function) -> Function:
    """The graph's generated code wants a plain function."""

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return rewritten


def _identity(node: Node) -> Function | None:
    name = base_name(node)
    if "_pool" in name and "adaptive" not in name and not arguments(node).get("stride"):
        return functools.partial(_with_stride, node.target)
    mode = arguments(node).get("rounding_mode")
    return _DIVISIONS.get(f"{name} {mode}" if mode else name)


def _with_stride(pool: Any, x: torch.Tensor, kernel: Any, *rest: Any, **named: Any) -> Any:
    return pool(x, kernel, kernel, *rest[1:], **named)


def _quotient(a: torch.Tensor, b: Any, rounding_mode: str = "floor") -> torch.Tensor:
    """Through a true division, which is in float64 for integers."""
    dtype = torch.result_type(a, b)
    ratio = (a if dtype.is_floating_point else a.double()) / b
    floor = ratio.floor()
    return (
        floor if rounding_mode == "floor" else torch.where(ratio < 0, -(-ratio).floor(), floor)
    ).to(dtype)


_DIVISIONS: dict[str, Function] = {
    "remainder": lambda a, b: a - _quotient(a, b) * b,
    "fmod": lambda a, b: a - _quotient(a, b, "trunc") * b,
    "floor_divide": _quotient,
    "div floor": _quotient,
    "div trunc": _quotient,
}


def _on_inputs(node: Node, change: Callable[[torch.Tensor], torch.Tensor]) -> Function | None:
    operator: Any = node.target
    # An operator that writes into its input would write into the copy.
    if getattr(schema_of(operator), "is_mutable", True):
        return None

    def changed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(torch.Tensor, change, (args, kwargs))
        return operator(*args, **kwargs)

    return changed


def _contiguous(node: Node) -> Function | None:
    # Not contiguous(), which keeps the strides of a channels_last tensor with one channel.
    return _on_inputs(node, lambda x: x.clone(memory_format=torch.contiguous_format))


def _in_float64(node: Node) -> Function | None:
    dtype = getattr(node.meta.get("val"), "dtype", None)
    widened = _on_inputs(node, lambda x: x.double() if x.dtype == dtype else x)
    if widened is None or dtype in (None, torch.bool, torch.float64):
        return None
    return lambda *args, **kwargs: widened(*args, **kwargs).to(dtype)


_WAYS: dict[str, Callable[[Any], Function | None]] = {
    "identity": _identity,
    "decomposed": lambda node: decomposition_table.get(node.target),
    "contiguous": _contiguous,
    "float64": _in_float64,
}
