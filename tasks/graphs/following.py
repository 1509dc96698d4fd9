"""Follows handles through a backend's passes: to the nodes that they make, or fail at."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.compat import patches
from opgap.tasks.graphs.operators import call_nodes, is_compute, is_helper, yields_tensor
from opgap.tasks.graphs.tags import HANDLE, OPERATOR, PART, ROLE, SHAPE, get_tag, set_tag


@contextlib.contextmanager
def following_replacements() -> Iterator[None]:
    """New nodes that take a marked node's place become parts of its operator."""

    def replace_all(original: Any, old: Node, replace_with: Node, *rest: Any, **named: Any) -> Any:
        if not named.get("propagate_meta"):
            _inherit(old, replace_with)
        return original(old, replace_with, *rest, **named)

    def replace_one(original: Any, user: Node, old_input: Node, new_input: Node) -> None:
        _inherit(old_input, new_input)
        original(user, old_input, new_input)

    with patches.REPLACE_ALL_USES.around(replace_all), patches.REPLACE_INPUT.around(replace_one):
        yield


@contextlib.contextmanager
def noting_the_suspect() -> Iterator[None]:
    """Gives an error the handle of the node that was in hand, which passes call `node`."""
    try:
        yield
    except Exception as error:
        # A pass manager raises an error of its own, from the pass's.
        frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
        nodes = (frame.f_locals.get("node") for frame, _ in reversed([*frames]))
        handles = (get_tag(node, HANDLE) for node in nodes if isinstance(node, Node))
        vars(error)["opgap_suspect"] = next(filter(None, handles), None)
        raise


def note_shapes(program: ExportedProgram) -> None:
    for node in filter(yields_tensor, call_nodes(program.graph_module)):
        set_tag(node, SHAPE, str(node.meta["val"].shape))


def return_borrowed_views(edge_nodes: Sequence[Node]) -> None:
    """A pass that reshapes an operator's input may copy the input's tags onto the reshape.

    Such a view follows its operator's result, has another shape, and serves one other operator.
    """
    for node in filter(yields_tensor, reversed(edge_nodes)):
        readers = {get_tag(user, HANDLE): user for user in node.users}
        is_reshaped = get_tag(node, SHAPE) not in (None, str(node.meta["val"].shape))
        serves_another = len(readers) == 1 and readers.keys().isdisjoint(
            [None, get_tag(node, HANDLE)]
        )
        if is_reshaped and serves_another and not (is_compute(node) or is_helper(node)):
            node.meta["custom"] = dict(next(iter(readers.values())).meta["custom"])


def _inherit(old: Node, new: object) -> None:
    if not isinstance(old, Node) or old.op != "call_function" or get_tag(old, HANDLE) is None:
        return
    parts: set[Node] = set()
    pending = [new]
    while pending:
        node = pending.pop()
        if node is old:
            return  # The new nodes were inserted after it, and do not replace it.
        is_new = isinstance(node, Node) and node.op == "call_function" and node not in parts
        if isinstance(node, Node) and is_new and get_tag(node, HANDLE) is None:
            parts.add(node)
            pending += node.all_input_nodes
    for node in parts:
        node.meta["custom"] = {**(node.meta.get("custom") or {}), **old.meta["custom"]}
        if get_tag(old, ROLE) == OPERATOR:
            set_tag(node, ROLE, PART)
