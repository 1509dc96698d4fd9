"""Lowers a model in this process, as a user's own script would, and runs the result."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from opgap.configs.targets import parse_target
from opgap.partitioning import ContextPartitioner
from opgap.tasks.backends.base import load_backend
from opgap.tasks.devices.base import Call
from opgap.tasks.devices.host import Host
from opgap.tasks.graphs.operators import base_name
from opgap.tasks.partition.quantize import quantize
from tests.models.cases import Apply


def conv(channels=8):
    return nn.Conv2d(channels, channels, 3, padding=1)


def chain(*steps, shape=(1, 8, 4, 4)):
    layers = [step if isinstance(step, nn.Module) else Apply(step) for step in steps]
    return nn.Sequential(*layers).eval(), (torch.randn(shape),)


def backend_for(target):
    return load_backend(parse_target(target, SimpleNamespace(context=None)))


def lower(model, target, rules=(), prepare=lambda program: None):
    module, inputs = model
    backend = backend_for(target)
    program = torch.export.export(module, inputs)
    prepare(program)
    if backend.target.is_quantized:
        program = quantize(program, backend, [inputs], inputs).program
    expected = program.module()(*inputs)
    partitioner = ContextPartitioner(backend.partitioner(), rules)
    edge = backend.to_edge(program, partitioner)
    with tempfile.TemporaryDirectory() as folder:
        written = backend.write(edge, Path(folder))
        device = backend.device() if written.is_delegated else Host()
        runs = device.run(Path(folder, written.runnable), [Call(inputs)], is_stateful=False)
        outputs = [output.clone() for output in next(runs).outputs]
    return SimpleNamespace(
        partitioner=partitioner,
        outputs=outputs,
        expected=list(expected) if isinstance(expected, tuple | list) else [expected],
        delegated=[[base_name(node) for node in part.operators] for part in partitioner.partitions],
        withdrawn={node.name: why for node, why in partitioner.withdrawals.items()},
    )
