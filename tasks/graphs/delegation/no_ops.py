"""Recognises operators that leave their input's elements as they are, in the same order."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from opgap.tasks.graphs.delegation.constants import Constants
from opgap.tasks.graphs.operators import CASTS, arguments, base_name, first_tensor, is_dequantize

NoOp = Literal[
    "view",
    "clone",
    "layout change",
    "same-type cast",
    "cancelled permute",
    "one-input cat",
    "full slice",
    "empty pad",
    "unit pool",
    "same-size resize",
    "unit reduction",
    "neutral operand",
    "constant",
]
EVERY_NO_OP: frozenset[NoOp] = frozenset(get_args(NoOp))

_RESHAPES = """
    view _unsafe_view reshape flatten unflatten squeeze unsqueeze select expand repeat alias detach
"""
_CLONES = "clone contiguous lift_fresh _clone_dim_order"
# A dequantized 1 is a product of two rounded numbers.
_DEQUANTIZED_TOLERANCE = 1e-6

Match = tuple[NoOp, Node]
"""The kind of no-op, and the input that it passes on."""


def match_no_op(node: Node, constants: Constants) -> Match | None:
    """Permutes are not matched here, as whether one cancels depends on its neighbours."""
    name = base_name(node)
    if name in _NEUTRAL:
        return _neutral_operand(node, constants)
    source = next(iter(node.all_input_nodes), None)
    if source is None or not _keeps_size(source, node):
        return None
    if name in _RESHAPES.split():
        return "view", source
    if name in _CLONES.split() or name in CASTS:
        if _tensor(source).dim_order() != _tensor(node).dim_order():
            return "layout change", source
        return ("same-type cast" if name in CASTS else "clone"), source
    for prefixes, kind, holds in _SAME_SIZE:
        if name.startswith(prefixes) and holds(node):
            return kind, source
    return None


def _tensor(node: Node) -> torch.Tensor:
    tensor = first_tensor(node)
    assert tensor is not None
    return tensor


def _keeps_size(source: Node, node: Node) -> bool:
    before, after = first_tensor(source), first_tensor(node)
    if before is None or after is None or before.dtype != after.dtype:
        return False
    return statically_known_true(before.numel() == after.numel())


def _keeps_shape(node: Node) -> bool:
    before = _tensor(node.all_input_nodes[0]).shape
    return statically_known_true(sym_eq(tuple(before), tuple(_tensor(node).shape)))


def _all_equal(values: Any, wanted: float) -> bool:
    values = values if isinstance(values, list | tuple) else [values]
    return all(value is None or value == wanted for value in values)


def _drops_indices(node: Node) -> bool:
    has_several = isinstance(node.meta["val"], list | tuple)
    return not has_several or all(user.args[1] == 0 or not user.users for user in node.users)


def _is_unit_pool(node: Node) -> bool:
    given = arguments(node)
    return (
        _keeps_shape(node)
        and _all_equal([*given["kernel_size"], given.get("divisor_override")], 1)
        and _all_equal(given["padding"], 0)
        and _drops_indices(node)
    )


def _is_same_size_resize(node: Node) -> bool:
    # A scale of 1.05 can keep the size and still move the sampling points.
    scales = (value for name, value in arguments(node).items() if name.startswith("scale"))
    return _keeps_shape(node) and all(_all_equal(scale, 1) for scale in scales)


_SAME_SIZE: list[tuple[tuple[str, ...], NoOp, Callable[[Node], bool]]] = [
    (("cat", "stack"), "one-input cat", lambda node: len(arguments(node)["tensors"]) == 1),
    (("slice", "narrow", "split"), "full slice", lambda node: "scatter" not in base_name(node)),
    (
        ("pad", "constant_pad", "reflection_pad", "replication_pad"),
        "empty pad",
        lambda node: _all_equal(node.args[1], 0),
    ),
    (("max_pool", "avg_pool"), "unit pool", _is_unit_pool),
    (
        ("adaptive_", "_adaptive_"),
        "unit pool",
        lambda node: _keeps_shape(node) and _drops_indices(node),
    ),
    (("upsample_",), "same-size resize", _is_same_size_resize),
    (("mean", "sum", "amax", "amin", "prod"), "unit reduction", lambda node: True),
    (
        ("max", "min"),
        "unit reduction",
        lambda node: "dim" in arguments(node) and _drops_indices(node),
    ),
]
# The neutral operand, and whether it may also come first.
_NEUTRAL = {"add": (0, True), "sub": (0, False), "mul": (1, True), "div": (1, False)}


def _neutral_operand(node: Node, constants: Constants) -> Match | None:
    if first_tensor(node) is None:
        return None
    neutral, commutes = _NEUTRAL[base_name(node)]
    given = arguments(node)
    if given.get("rounding_mode"):
        return None
    orders = [node.args[:2]]
    if commutes and given.get("alpha", 1) == 1:
        orders.append(node.args[1::-1])
    for source, operand in orders:
        if not isinstance(source, Node) or not _keeps_size(source, node):
            continue
        value = constants.value(operand)
        if value is None:
            continue
        is_dequantized = isinstance(operand, Node) and is_dequantize(operand)
        tolerance = neutral * _DEQUANTIZED_TOLERANCE * is_dequantized
        distance = (torch.as_tensor(value, dtype=torch.float64) - neutral).abs()
        if bool((distance <= tolerance).all()):
            return "neutral operand", source
    return None
