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
from opgap.tasks.devices.host import Host
from opgap.tasks.graphs.operators import call_nodes, has_delegates, is_helper, op_name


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
        is_delegated = has_delegates(only_program(edge).graph_module)
        written = backend.write(edge, Path(folder))
        session = (backend.device() if is_delegated else Host()).open(
            Path(folder, written.runnable)
        )
        outputs = ([*session.call(FORWARD, it).outputs] for it in calls)
        return [pytree.tree_map_only(torch.Tensor, torch.clone, it) for it in outputs]
