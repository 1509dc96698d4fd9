"""Spares XNNPACK's passes the retracing and checking of a graph that none of them has changed."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from executorch.backends.xnnpack._passes import XNNPACKPassManager
from executorch.exir.pass_base import ExportPass, PassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram
from torch.fx import GraphModule

_HOOKS = [
    name
    for name in dir(ExportPass)
    if name.startswith(("call_", "Export"))
    or name in ("placeholder", "output", "on_attr", "inputs")
]


class _Seen:
    """A graph as it last was. Any edit of a node replaces one of these objects."""

    def __init__(self) -> None:
        self._parts: list[object] = []

    def note(self, module: GraphModule) -> None:
        self._parts = _parts_of(module)

    def is_as(self, module: GraphModule) -> bool:
        parts = _parts_of(module)
        return len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))


def _parts_of(module: GraphModule) -> list[object]:
    return [
        part
        for node in module.graph.nodes
        for part in (node, node.target, node.args, node.kwargs, node.meta.get("val"))
    ]


def skipping_idle_passes() -> contextlib.AbstractContextManager[object]:
    transform = XNNPACKPassManager.transform

    def run(manager: XNNPACKPassManager) -> Any:
        with _remembering():
            return transform(manager)

    return patch.object(XNNPACKPassManager, "transform", run)


@contextlib.contextmanager
def _remembering() -> Iterator[None]:
    retrace, check = ExportPass.call, ExportedProgramPassManager.check
    traced, checked = _Seen(), _Seen()

    def retrace_if_changed(own: ExportPass, module: GraphModule) -> PassResult:
        only_copies = all(getattr(type(own), it) is getattr(ExportPass, it) for it in _HOOKS)
        if only_copies and traced.is_as(module) and not module.graph.find_nodes(op="get_attr"):
            return PassResult(module, True)
        result = retrace(own, module)
        traced.note(result.graph_module)
        return result

    def check_if_changed(manager: Any, program: ExportedProgram) -> None:
        if not checked.is_as(program.graph_module):
            check(manager, program)
            checked.note(program.graph_module)

    with (
        patch.object(ExportPass, "call", retrace_if_changed),
        patch.object(ExportedProgramPassManager, "check", check_if_changed),
    ):
        yield
