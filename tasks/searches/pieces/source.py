"""Writes a program's graph as the source of a torch module."""

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from opgap.tasks.compat.pytorch import OpOverload
from opgap.tasks.graphs.operators import arguments, is_cond, is_control_flow, is_getitem, subgraphs
from opgap.tasks.graphs.program import Program

_INDENT = "    "


def weight_names(program: Program) -> dict[Node, str]:
    """After the operator that reads each, so that none of the model's own names shows."""
    names: dict[Node, str] = {}
    for node, value in program.constants.items():
        if node in program.state:
            names[node] = f"state{len(names)}"
        elif isinstance(value, torch.Tensor) and node.users:
            reader = next(iter(node.users))
            roles = (role for role, given in arguments(reader).items() if given is node)
            names[node] = f"{reader.name.strip('_')}_{next(roles, len(names))}"
    return names


def module_source(program: Program, weights: Mapping[Node, str]) -> str:
    parameters = program.exported.graph_signature.inputs_to_parameters
    holding = [
        f'self.{name} = torch.nn.Parameter(weights["{name}"], requires_grad={program.trains(node)})'
        if node.name in parameters
        else f'self.register_buffer("{name}", weights["{name}"].clone())'
        for node, name in weights.items()
    ]
    lines = ["class Model(torch.nn.Module):"]
    if holding:
        lines += _indented(
            ["def __init__(self):", *_indented(["super().__init__()", *holding]), ""]
        )
    names = {node: f"self.{name}" for node, name in weights.items()}
    inputs = ["self", *(node.name for node in program.inputs)]
    body = [*_statements(program.exported.graph, names), *_updates(program, names)]
    forward = _function("forward", inputs, body, _literal(tuple(program.outputs), names))
    return "\n".join([*lines, *_indented(forward)])


def _updates(program: Program, names: Mapping[Node, str]) -> Iterator[str]:
    for buffer, name in program.state.items():
        yield f"{names[buffer]}.copy_({_literal(program.updates[name], names)})"


def _function(name: str, inputs: list[str], body: list[str], result: str) -> list[str]:
    return [f"def {name}({', '.join(inputs)}):", *_indented([*body, f"return {result}"])]


def _statements(graph: Graph, names: Mapping[Node, str]) -> Iterator[str]:
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if is_control_flow(node):
            attributes = (it for it in node.all_input_nodes if it.op == "get_attr")
            for attribute, part in zip(attributes, subgraphs(node), strict=True):
                operands = part.graph.find_nodes(op="placeholder")
                own = {operand: f"in{index}" for index, operand in enumerate(operands)}
                body, result = [*_statements(part.graph, own)], part.graph.output_node().args[0]
                yield from _function(str(attribute), [*own.values()], body, _literal(result, own))
        call = _call(node, names)
        yield f"{node.name} = {call}" if node.users else call


def _call(node: Node, names: Mapping[Node, str]) -> str:
    words = [_literal(value, names) for value in node.args]
    if is_getitem(node):
        return f"{words[0]}[{words[1]}]"
    words += (f"{name}={_literal(value, names)}" for name, value in node.kwargs.items())
    return f"{_callee(node)}({', '.join(words)})"


def _callee(node: Node) -> str:
    if is_cond(node):
        return "torch.cond"
    if isinstance(node.target, OpOverload):
        return f"torch.ops.{node.target}".removesuffix(".default")
    name = getattr(node.target, "__name__", str(node.target))
    for module in (operator, math, torch):
        if getattr(module, name, None) is node.target:
            return f"{module.__name__}.{name}"
    return f"torch.ops.higher_order.{name}"


def _literal(value: Any, names: Mapping[Node, str]) -> str:
    if isinstance(value, Node):
        return names.get(value, value.name)
    if isinstance(value, list | tuple):
        items = ", ".join(_literal(item, names) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return f'torch.device("{value}")' if isinstance(value, torch.device) else repr(value)


def _indented(lines: list[str]) -> list[str]:
    return [f"{_INDENT}{line}" if line else "" for line in lines]
