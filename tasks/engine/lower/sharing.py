"""A shortcut: the tapped lowering starts from the edge program that the shipped one has made.

That is about half of a lowering. An edge program cannot be saved, so both run in one process.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.backends.lowering import only_program
from opgap.tasks.compat import patches
from opgap.tasks.engine.lower.instrument import return_also
from opgap.tasks.graphs.operators import call_nodes, is_getitem, producer
from opgap.tasks.graphs.saving import flatten_signature
from opgap.tasks.graphs.scalars import is_symbolic
from opgap.tasks.graphs.tags import SERIAL, get_tag, set_tag


@dataclass(frozen=True)
class _Kept:
    manager: EdgeProgramManager
    constants: dict[str, Any]
    """Delegating takes these out of the edge program, and changes nothing else in it."""
    operators: list[Any]


_KEPT: dict[str, _Kept] = {}


@contextlib.contextmanager
def keeping_edge(method: str, program: ExportedProgram) -> Iterator[None]:
    """For the next tapped lowering in this process, which has to be of the same program."""
    operators = _numbered(program)

    def keep(to_edge: Any, *arguments: Any) -> EdgeProgramManager:
        manager: EdgeProgramManager = to_edge(*arguments)
        # A backend also lowers patterns of its own.
        if any(it is program for it in arguments[1].values()):
            _KEPT[method] = _Kept(manager, {**only_program(manager).constants}, operators)
        return manager

    def forget(transform: Any, *arguments: Any, **named: Any) -> Any:
        """A user's pass may change it in place."""
        if method in _KEPT and arguments[0] is _KEPT[method].manager:
            del _KEPT[method]
        return transform(*arguments, **named)

    with patches.MAKE_EDGE_PROGRAM.around(keep), patches.EDGE_TRANSFORM.around(forget):
        yield


def reusing_edge(
    method: str, program: ExportedProgram, taps: Sequence[Node]
) -> contextlib.AbstractContextManager[object]:
    """It does nothing unless each of the program's `taps` is exactly one node of the edge graph."""
    kept = _KEPT.pop(method, None)
    if kept is None or kept.operators != _numbered(program):
        return contextlib.nullcontext()
    edge = only_program(kept.manager)
    results = _results_by_operator(edge)
    found = [it for tap in taps if (it := _counterpart(tap, results))]
    if len(found) < len(taps):
        return contextlib.nullcontext()
    edge.constants.update(kept.constants)
    return_also(edge, found)
    flatten_signature(edge)
    edge.graph.output_node().meta.pop("val", None)

    def recall(to_edge: Any, *arguments: Any) -> Any:
        is_own = any(it is program for it in arguments[1].values())
        return kept.manager if is_own else to_edge(*arguments)

    return patches.MAKE_EDGE_PROGRAM.around(recall)


def _numbered(program: ExportedProgram) -> list[Any]:
    """Marks the operators with their places, which saving keeps, and lists them."""
    nodes = [node for node in call_nodes(program.graph_module) if not is_getitem(node)]
    for serial, node in enumerate(nodes, 1):
        set_tag(node, SERIAL, serial)
    return [node.target for node in nodes]


def _serial_of(node: Node) -> int | None:
    return get_tag(producer(node)[0], SERIAL) if node.op == "call_function" else None


def _results_by_operator(edge: ExportedProgram) -> dict[int | None, list[Node]]:
    """Of the nodes that an operator has become, those that something else reads."""
    calls = [node for node in edge.graph.nodes if node.op == "call_function"]
    results: dict[int | None, list[Node]] = defaultdict(list)
    # A node without a mark might be the end of any operator.
    for node in calls if all(map(_serial_of, calls)) else ():
        is_read = any(_serial_of(user) != _serial_of(node) for user in node.users)
        # A size is read under the mark of whichever operator first needs it.
        if is_read and not is_symbolic(node):
            results[_serial_of(node)].append(node)
    return results


def _counterpart(tap: Node, results: dict[int | None, list[Node]]) -> Node | None:
    nodes = results[_serial_of(tap)]
    if is_getitem(tap):
        is_whole = len({producer(it)[0] for it in nodes}) == 1
        nodes = [it for it in nodes if is_whole and is_getitem(it) and it.args[1] == tap.args[1]]
    if len(nodes) != 1:
        return None
    one, other = tap.meta["val"], nodes[0].meta["val"]
    is_tensor = isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)
    # As text, since comparing symbolic sizes would add guards.
    is_alike = is_tensor and (one.dtype, str(one.shape)) == (other.dtype, str(other.shape))
    return nodes[0] if is_alike else None
