"""Exports a model in the caller's own process, and leaves that as it found it."""

from typing import Any

import torch
from torch.export import ExportedProgram

from opgap.configs.errors import ConfigError
from opgap.configs.methods import Model
from opgap.tasks.engine.inputs.sources.loading import as_app
from opgap.tasks.engine.model.failing import naming_the_line
from opgap.tasks.engine.model.state import left_as_found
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
        with left_as_found(getattr(it[0], "__self__", it[0]) for it in methods), naming_the_line():
            app = as_app(built, "It is")
            return Outcome(store_export(work.stored, app, dtypes, is_live=True)[0])
    except Exception as error:
        raise as_stage_failure(error) from error
