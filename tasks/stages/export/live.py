"""Exports a model in the caller's own process, and leaves that as it found it."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from opgap.configs.errors import ConfigError
from opgap.configs.methods import Model
from opgap.tasks.engine.inputs.sources.loading import as_app
from opgap.tasks.engine.model.failing import naming_the_line
from opgap.tasks.stages.export.job import store_export
from opgap.tasks.stages.failure import as_stage_failure
from opgap.tasks.stages.work import Outcome, Work


def export_live(work: Work, module: Any, inputs: Any) -> Outcome:
    if not isinstance(module, torch.nn.Module | ExportedProgram | Model):
        raise ConfigError(f"opgap.check takes a torch.nn.Module, and not {type(module).__name__}.")
    dtypes = [*filter(None, [work.cell.target.casts_to])]
    built: Any = module
    if not isinstance(module, Model):
        built = module.module() if isinstance(module, ExportedProgram) else module, inputs
    try:
        methods = built.methods.values() if isinstance(built, Model) else [built]
        with _left_as_found(methods), naming_the_line():
            app = as_app(built, "It is")
            return Outcome(store_export(work.stored, app, dtypes, is_live=True)[0])
    except Exception as error:
        raise as_stage_failure(error) from error


@contextlib.contextmanager
def _left_as_found(methods: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        for module in (getattr(it[0], "__self__", it[0]) for it in methods):
            for part in module.modules() if isinstance(module, torch.nn.Module) else ():
                undo.callback(setattr, part, "training", part.training)
        yield
