"""Exports a model in the caller's own process, and leaves that as it found it."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from opgap.configs.errors import ConfigError
from opgap.tasks.engine.models.sources import ready_to_ship, split_arguments
from opgap.tasks.engine.tracing.loaded import LoadedModel
from opgap.tasks.stages.export.job import store_export
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.work import Outcome, Work
from opgap.tasks.workers.failures import describe


def export_live(work: Work, module: torch.nn.Module, inputs: Any) -> Outcome:
    if not isinstance(module, torch.nn.Module | ExportedProgram):
        raise ConfigError(f"opgap.check takes a torch.nn.Module, and not {type(module).__name__}.")
    dtypes = [*filter(None, [work.cell.target.casts_to])]
    try:
        with _left_as_found(module):
            if isinstance(module, ExportedProgram):
                module = module.module()
            loaded = ready_to_ship(LoadedModel(module, *split_arguments(module, inputs)))
            return Outcome(store_export(work.stored, loaded, dtypes, is_live=True)[0])
    except Exception as error:
        raise StageFailed(describe(error)) from error


@contextlib.contextmanager
def _left_as_found(module: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        for part in module.modules() if isinstance(module, torch.nn.Module) else ():
            undo.callback(setattr, part, "training", part.training)
        yield
