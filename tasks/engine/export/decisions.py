"""Finds the integer outputs that are decided by floats, as by an argmax or a threshold."""

from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.artifacts.facts import Decision
from opgap.tasks.compat.pytorch import example_size
from opgap.tasks.graphs.operators import (
    CASTS,
    arguments,
    base_name,
    first_tensor,
    is_rearrangement,
    is_selection,
    producer,
    results_of,
    yields_tensor,
)
from opgap.tasks.graphs.saving import computed_outputs


def find_decisions(program: ExportedProgram) -> Iterator[Decision]:
    leaves = results_of(program.graph)[-len(program.graph_signature.user_outputs) :]
    for index, node in enumerate(leaves[at] for at in computed_outputs(program)):
        if not _is_float(node) and floats_behind(node):
            source = producer(node)[0]
            axis = arguments(source).get("dim", -1) if base_name(source) == "topk" else None
            choice = _before_copying(node)
            sizes = [example_size(it.meta["val"].numel(), 1) for it in (node, choice)]
            yield Decision(
                output=index,
                unordered_axis=axis,
                copies=max(sizes[0] // max(sizes[1], 1), 1),
                is_yes_or_no=choice.meta["val"].dtype is torch.bool,
            )


def _before_copying(node: Node) -> Node:
    while is_rearrangement(node) or is_selection(node) or base_name(node) in CASTS:
        source = node.all_input_nodes[0]
        if not (source.op == "call_function" and yields_tensor(source)):
            break
        node = source
    return node


def floats_behind(node: Node) -> list[Node]:
    """The nearest floats that operators compute on the way to it. A size is no value."""
    found, seen, pending = [], {node}, [node]
    while pending:
        current = pending.pop()
        is_size = current.op == "call_function" and base_name(current).startswith("sym_")
        if _is_float(current):
            found += [current] * (current.op == "call_function")
        elif not is_size:
            pending += (it for it in current.all_input_nodes if it not in seen)
            seen.update(current.all_input_nodes)
    return found


def _is_float(node: Node) -> bool:
    """Not so an operator with several results, whose indices may be what is used."""
    tensor = first_tensor(node)
    is_single = not isinstance(node.meta.get("val"), list | tuple)
    return is_single and tensor is not None and (tensor.is_floating_point() or tensor.is_complex())
