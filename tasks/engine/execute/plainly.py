"""Lowers and runs one method by a backend's own steps, with no plan, taps or store."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.lowering import only_program
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.devices.base import Hints
from opgap.tasks.devices.host import Host
from opgap.tasks.graphs.operators import call_nodes, has_delegates, is_helper, op_name
from opgap.tasks.graphs.samples import Call


def to_edge_plainly(backend: Backend, program: ExportedProgram) -> EdgeProgramManager:
    own = backend.steps.partitioner
    return backend.to_edge(program, own(program) if own else None)


def left_on_cpu(lowered: ExportedProgram) -> list[Node]:
    calls = call_nodes(lowered.graph_module)
    return [it for it in calls if not (is_helper(it) or "call_delegate" in op_name(it))]


def run_plainly(
    backend: Backend, edge: EdgeProgramManager, calls: Iterable[Sequence[Any]]
) -> list[list[Any]]:
    """Each call's outputs, after the inputs and buffers that it has written to."""
    with tempfile.TemporaryDirectory() as folder:
        program = only_program(edge)
        device = backend.device() if has_delegates(program.graph_module) else Host()
        has_state = bool(program.graph_signature.buffers_to_mutate)
        session = device.open(Path(folder, backend.write(edge, Path(folder)).runnable))
        made, results = list[Call](), []
        for inputs in calls:
            outputs = session.call(FORWARD, inputs, Hints(earlier=[*made] * has_state)).outputs
            results.append(pytree.tree_map_only(torch.Tensor, torch.clone, [*outputs]))
            made.append(Call(FORWARD, inputs))
        return results
