"""Pays, once and before any fork, for what a process's first export and lowering set up."""

import io
import os
import threading

import pyarrow as pa
import torch
from pydantic import BaseModel
from tqdm import tqdm

from opgap.configs.backends import DEFAULT_TARGET, target_names, target_of
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.compat.shortcuts.switch import shortcuts
from opgap.tasks.stages.execute import job as execute
from opgap.tasks.stages.execute import timing_job
from opgap.tasks.stages.export import job as export
from opgap.tasks.stages.gap import job as gap
from opgap.tasks.stages.handles import job as handles
from opgap.tasks.stages.lower import job as lower
from opgap.tasks.stages.partition import job as partition

JOBS = export, handles, partition, lower, execute, gap, timing_job


def import_jobs() -> None:
    # A child forked after its parent has used torch's thread pool hangs in eager mode.
    torch.set_num_threads(1)
    # A fork has to make that pool anew, and aborts if two of autograd's threads do so at once.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    # Otherwise torch.export leaves tqdm's monitor thread running.
    tqdm.monitor_interval = 0
    # Every run of a graph takes this lock. All forks would share tqdm's own, and one that was
    # killed while it held that would stop the others for ever.
    tqdm.set_lock(threading.RLock())
    _build_validators(BaseModel)
    with shortcuts():
        # Arrow imports pandas when it first builds an array.
        pa.array([0])
        _default_backend()


def _build_validators(base: type[BaseModel]) -> None:
    """Or each job would on first use. That crashes Python 3.13.0 inside a comprehension."""
    for kind in base.__subclasses__():
        if kind.__module__.startswith("opgap."):
            kind.model_rebuild()
            _build_validators(kind)


@shortcuts()
def lower_once() -> None:
    model, inputs, saved = torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),), io.BytesIO()
    torch.export.save(torch.export.export(model, inputs), saved)
    saved.seek(0)
    backend, program = _default_backend(), torch.export.load(saved)
    backend.to_executorch(backend.to_edge(program, backend.run_step("partitioner", program)))


def _default_backend() -> Backend:
    return load_backend(target_of(**target_names()[DEFAULT_TARGET]))
