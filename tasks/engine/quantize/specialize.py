"""Fixes a dynamic program at one size, for a backend that has only static shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from opgap.artifacts.facts import Argument
from opgap.tasks.graphs.scalars import is_symbolic, return_numbers_as_tensors


def specialize(
    program: ExportedProgram, arguments: Sequence[Argument], example: tuple[Any, ...]
) -> ExportedProgram:
    # A size that is returned would become a constant, and the program would have fewer outputs.
    return_numbers_as_tensors(program, is_symbolic)
    module = program.module(check_guards=False)
    placeholders = module.graph.find_nodes(op="placeholder")
    for argument, given, value in zip(arguments, placeholders, example, strict=True):
        for item in list(given.users) if argument.number else ():
            _replace_with_literal(item, int(value))
    module.recompile()
    return torch.export.export(module, example)


def _replace_with_literal(node: Node, value: int) -> None:
    for reader in list(node.users):
        both = reader.args, reader.kwargs
        reader.args, reader.kwargs = map_arg(both, lambda it: value if it is node else it)
    node.graph.erase_node(node)
