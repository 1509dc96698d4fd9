"""Lowers a model in this process, as a user's own script would, and runs the result."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from opgap.configs.backends import target_names, target_of
from opgap.partitioning import ContextPartitioner
from opgap.tasks.backends.base import load_backend
from opgap.tasks.compat.shortcuts.switch import shortcuts
from opgap.tasks.devices.host import Host
from opgap.tasks.engine.quantize.quantize import quantize
from opgap.tasks.graphs.operators import base_name, has_delegates
from tests.models.cases import Apply


def conv(channels=8):
    return nn.Conv2d(channels, channels, 3, padding=1)


def chain(*steps, shape=(1, 8, 4, 4)):
    layers = [step if isinstance(step, nn.Module) else Apply(step) for step in steps]
    return nn.Sequential(*layers).eval(), (torch.randn(shape),)


def backend_for(target):
    return load_backend(target_of(**target_names()[target]))


@shortcuts()
def lower(model, target, rules=(), prepare=lambda program: None):
    module, inputs = model
    backend = backend_for(target)
    program = torch.export.export(module, inputs)
    prepare(program)
    if backend.target.is_quantized:
        program = quantize(program, backend, inputs)
    expected = program.module()(*inputs)
    partitioner = ContextPartitioner(backend.run_step("partitioner", program), rules)
    edge = backend.to_edge(program, partitioner)
    with tempfile.TemporaryDirectory() as folder:
        device = backend.device() if has_delegates(edge.exported_program().graph_module) else Host()
        session = device.open(Path(folder, backend.write(edge, Path(folder)).runnable))
        outputs = [output.clone() for output in session.call("forward", inputs).outputs]
    return SimpleNamespace(
        partitioner=partitioner,
        outputs=outputs,
        expected=list(expected) if isinstance(expected, tuple | list) else [expected],
        delegated=[[base_name(node) for node in part.operators] for part in partitioner.partitions],
        withdrawn={node.name: why for node, why in partitioner.withdrawals.items()},
    )
