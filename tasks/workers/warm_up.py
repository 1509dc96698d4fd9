"""Pays, once and before any fork, for what a process's first export and lowering set up."""

import io
import pkgutil

import pyarrow as pa
import torch
from tqdm import tqdm

from opgap.configs.targets import XnnpackTarget
from opgap.tasks.backends.base import load_backend
from opgap.tasks.partition.quantize import quantize
from opgap.tasks.workers.shortcuts import take_shortcuts

_JOB_MODULES = ("export", "handles", "partition", "lower", "execute", "gap")


def import_jobs() -> None:
    # A child forked after its parent has used torch's thread pool hangs in eager mode.
    torch.set_num_threads(1)
    # Otherwise torch.export leaves tqdm's monitor thread running.
    tqdm.monitor_interval = 0
    take_shortcuts()
    for stage in _JOB_MODULES:
        pkgutil.resolve_name(f"opgap.tasks.{stage}.job")
    # Arrow imports pandas when it first builds an array.
    pa.array([0])


def lower_once() -> None:
    model = torch.nn.Linear(2, 2).eval()
    inputs = (torch.ones(1, 2),)
    saved = io.BytesIO()
    torch.export.save(torch.export.export(model, inputs), saved)
    saved.seek(0)
    backend = load_backend(XnnpackTarget(name="warm-up", backend="xnnpack", precision="int8"))
    program = quantize(torch.export.load(saved), backend, [inputs], inputs).program
    backend.to_executorch(backend.to_edge(program, backend.partitioner()))
