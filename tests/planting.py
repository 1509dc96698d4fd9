"""The real XNNPACK backend, with a fault planted in the program just before it is lowered."""

import ctypes
import operator
import os
import subprocess
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from opgap.tasks.backends.xnnpack.adapter import Xnnpack
from opgap.tasks.backends.xnnpack.target import XnnpackTarget
from opgap.tasks.devices.base import Execution
from opgap.tasks.devices.host import Host, HostSession
from opgap.tasks.graphs.operators import is_compute, module_path
from tests.planted_weights import negate_weights

_BREAKDOWNS = {
    "segfault": lambda: ctypes.string_at(0),
    "full_disk": lambda: subprocess.run(["sh", "-c", "ls / >/dev/full"], check=True),
    "misuses_opgap": lambda: module_path(None),
}


class PlantedTarget(XnnpackTarget):
    adapter = "tests.planting:Planted"

    modules: tuple[str, ...] = ()
    unplugged_while: str = ""
    """The device fails for as long as this file exists."""
    fault: Literal[
        "scale",
        "nan",
        "weights",
        "unless_tapped",
        "abort_if_tapped",
        "odd_sizes",
        "unruly",
        "segfault",
        "together",
        "full_disk",
        "full_disk_if_alone",
        "misuses_opgap",
    ] = "scale"


class Planted(Xnnpack):
    def device(self):
        if Path(self.target.unplugged_while).is_file():
            raise RuntimeError("the device is unplugged")
        return Unruly() if self.target.fault == "unruly" else super().device()

    def to_edge(self, program, partitioner):
        graph, fault = program.graph, self.target.fault
        operators = [it for it in graph.nodes if it.op == "call_function" and is_compute(it)]
        if fault == "full_disk_if_alone":
            fault = "scale" if len(operators) > 1 else "full_disk"
        for node in operators:
            if module_path(node) not in self.target.modules:
                continue
            is_tapped = graph.output_node() in node.users
            if fault == "abort_if_tapped" and is_tapped:
                os.abort()
            elif fault in _BREAKDOWNS:
                _BREAKDOWNS[fault]()
            elif fault == "together" and self._is_last_of_all(graph, node):
                _multiply(program, node, 1.25)
            elif fault == "odd_sizes":
                _multiply_at_odd_lengths(program, node)
            elif fault == "weights":
                negate_weights(program, node)
            elif fault in ("scale", "nan") or (fault == "unless_tapped" and not is_tapped):
                _multiply(program, node, float("nan") if fault == "nan" else 1.25)
        program.graph_module.recompile()
        return super().to_edge(program, partitioner)

    def _is_last_of_all(self, graph, node):
        """Any tap hides this fault, and so does the absence of one of its modules."""
        has_all = set(self.target.modules) <= set(map(module_path, graph.nodes))
        return (
            has_all and self.purpose == "shipped" and module_path(node) == self.target.modules[-1]
        )


class Unruly(Host):
    """The real runtime, but it dies at length 5, and is wrong for good once a size has shrunk."""

    def open(self, program, data):
        return UnrulySession(program)


class UnrulySession(HostSession):
    lengths = ()

    def call(self, method, inputs, hints):
        lengths = self.lengths = [*self.lengths, inputs[0].shape[1]]
        if lengths[-1] == 5:
            os.abort()
        run = super().call(method, inputs)
        is_stale = lengths[-1] == max(lengths) and lengths[:-1] != sorted(lengths[:-1])
        return Execution([output * (1 + is_stale) for output in run.outputs], run.seconds)


def _multiply_at_odd_lengths(program, node):
    graph, readers = program.graph, list(node.users)
    length = node.meta["val"].shape[1]
    with graph.inserting_before(node.next):
        size = graph.call_function(torch.ops.aten.sym_size.int, (node, 1))
        parity = graph.call_function(operator.mod, (size, 2))
        factor = graph.call_function(operator.add, (parity, 1))
        product = graph.call_function(torch.ops.aten.mul.Tensor, (node, factor))
    values = length, length % 2, length % 2 + 1, node.meta["val"]
    for added, value in zip((size, parity, factor, product), values, strict=True):
        added.meta["val"] = value
    for reader in readers:
        reader.replace_input_with(node, product)
    program.graph_signature.replace_all_uses(node.name, product.name)


def _multiply(program, node, factor):
    with program.graph.inserting_after(node):
        product = program.graph.call_function(torch.ops.aten.mul.Scalar, (node, factor))
    product.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(product, lambda user: user is not product)
    program.graph_signature.replace_all_uses(node.name, product.name)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.middle = nn.Tanh()
        self.left = nn.Linear(16, 16)
        self.right = nn.Linear(16, 16)
        self.last = nn.Linear(16, 16)

    def forward(self, x):
        x = self.middle(self.first(x))
        return self.last(self.left(x) + self.right(x))


def forked():
    return Forked().eval(), (torch.randn(8, 16),)
