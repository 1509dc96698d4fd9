"""Loads a model from any form of SOURCE."""

import contextlib
import copy
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from opgap.configs.sources import Source, SourceKind
from opgap.configs.sweep import Model
from opgap.tasks.engine.errors import ModelError
from opgap.tasks.engine.models import hubs
from opgap.tasks.engine.models.pt2 import load_pt2
from opgap.tasks.engine.tracing.loaded import LoadedModel
from opgap.tasks.engine.tracing.state import seed_everything
from opgap.tasks.engine.user_code import function_in, import_source


def load_model(model: Model) -> LoadedModel:
    seed_everything()
    source = Source.parse(model.source)
    loaders = {
        SourceKind.FILE: _call_function,
        SourceKind.MODULE: _call_function,
        SourceKind.PT2: load_pt2,
        SourceKind.ETRECORD: _load_etrecord,
        SourceKind.TIMM: hubs.load_timm,
        SourceKind.TORCHVISION: hubs.load_torchvision,
        SourceKind.HF: hubs.load_hf,
    }
    loaded = loaders[source.kind](source, model)
    if model.tokenizer and loaded.tokenizer is None:
        loaded = replace(loaded, tokenizer=hubs.load_tokenizer(model.tokenizer))
    return ready_to_ship(loaded)


def _load_etrecord(source: Source, model: Model) -> LoadedModel:
    # Only now, since ExecuTorch's devtools take a second to import.
    from opgap.tasks.engine.dumps.importing import load_recorded_model

    return load_recorded_model(source, model)


def ready_to_ship(loaded: LoadedModel) -> LoadedModel:
    module = loaded.model
    parts = module.modules() if isinstance(module, torch.fx.GraphModule) else ()
    if not any(isinstance(part, FakeQuantizeBase | ObserverBase) for part in parts):
        return _in_eval_mode(loaded)
    converted = move_exported_model_to_eval(convert_pt2e(copy.deepcopy(module)))
    warning = "The model was prepared for quantization, so opgap called convert_pt2e on it."
    return replace(loaded, model=converted, warnings=(*loaded.warnings, warning))


def _in_eval_mode(loaded: LoadedModel) -> LoadedModel:
    module = loaded.model
    if isinstance(module, ExportedProgram | torch.fx.GraphModule):
        return loaded
    training = [name for name, part in module.named_modules() if part.training]
    if not training:
        return loaded
    module.eval()
    what = f"Module '{training[0]}'" if training[0] else "The model"
    warning = (
        f"{what} was left in training mode, so opgap called .eval(). Do the same before you"
        " export it, or dropout and batch norm will ship as in training."
    )
    return replace(loaded, warnings=(*loaded.warnings, warning))


def _call_function(source: Source, model: Model) -> LoadedModel:
    match function_in(import_source(model.source, str(model.import_path)), source)():
        case (torch.nn.Module() as built, inputs):
            return LoadedModel(built, *split_arguments(built, inputs))
        case (torch.nn.Module() as built, tuple() | list() as args, Mapping() as kwargs):
            return LoadedModel(built, tuple(args), dict(kwargs))
        case other:
            raise ModelError(
                f"{source.function}() returned {type(other).__name__}. It must return (module,"
                " example inputs), as in: return model.eval(), (torch.randn(1, 3, 224, 224),)"
            )


def split_arguments(module: torch.nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The first reading of the example inputs that `forward` accepts."""
    readings: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
    match inputs:
        case Mapping():
            readings = [((), dict(inputs))]
        case (tuple() | list() as args, Mapping() as kwargs):
            readings = [(tuple(args), dict(kwargs)), (tuple(inputs), {})]
        case tuple() | list():
            readings = [(tuple(inputs), {})]
    readings.append(((inputs,), {}))
    for args, kwargs in readings:
        with contextlib.suppress(TypeError):
            inspect.signature(module.forward).bind(*args, **kwargs)
            return args, kwargs
    return readings[0]
