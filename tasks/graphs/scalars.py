"""Nodes whose value is a Python number that is only known at run time."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import Node

from opgap.tasks.compat.pytorch import detect_fake_mode
from opgap.tasks.graphs.operators import base_name, results_of

_DTYPES = {torch.SymInt: torch.int64, torch.SymBool: torch.bool, torch.SymFloat: torch.float64}
_CHECKS = ("_assert", "sym_constrain_range")


def is_symbolic(node: Node) -> bool:
    return type(node.meta.get("val")) in _DTYPES


def dtype_of(node: Node) -> torch.dtype:
    """Of its tensor, or of the scalar tensor that holds its number exactly."""
    value = node.meta["val"]
    dtype: torch.dtype = _DTYPES.get(type(value)) or value.dtype
    return dtype


def is_check(node: Node) -> bool:
    return node.op == "call_function" and base_name(node).startswith(_CHECKS)


def only_feeds_checks(node: Node) -> bool:
    return all(
        is_check(user) or (is_symbolic(user) and only_feeds_checks(user)) for user in node.users
    )


def as_scalar_tensor(node: Node) -> Node:
    graph = node.graph
    options: dict[str, Any] = {"dtype": dtype_of(node)}
    with graph.inserting_before(graph.output_node()):
        wrapped = graph.call_function(torch.ops.aten.scalar_tensor.default, (node,), options)
    mode = detect_fake_mode([other.meta.get("val") for other in graph.find_nodes(op="placeholder")])
    assert mode is not None
    with mode:
        wrapped.meta["val"] = torch.empty((), **options)
    # Export's verifier asks every node for these.
    wrapped.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
    wrapped.meta["torch_fn"] = ("scalar_tensor", "builtin_function_or_method.scalar_tensor")
    return wrapped


def return_numbers_as_tensors(program: ExportedProgram, which: Callable[[Node], bool]) -> bool:
    """Changes the program in place. Says whether it returned any such number."""
    graph, specs = program.graph, program.graph_signature.output_specs
    results = list(results_of(graph))
    positions = [
        position
        for position, (value, spec) in enumerate(zip(results, specs, strict=True))
        if spec.kind is OutputKind.USER_OUTPUT and isinstance(value, Node) and which(value)
    ]
    for position in positions:
        results[position] = as_scalar_tensor(results[position])
        specs[position].arg = TensorArgument(results[position].name)
    if positions:
        graph.output_node().args = (tuple(results),)
        program.graph_module.recompile()
    return bool(positions)
