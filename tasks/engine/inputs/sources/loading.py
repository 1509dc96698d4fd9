"""Loads a model from any form of SOURCE."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from types import MethodType
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from opgap.configs import methods
from opgap.configs.errors import suggest
from opgap.configs.models import ModelConfig
from opgap.configs.sources import Source, SourceKind
from opgap.tasks.engine.inputs.sources import hubs
from opgap.tasks.engine.inputs.sources.generation import load_generator
from opgap.tasks.engine.inputs.sources.pt2 import load_pt2
from opgap.tasks.engine.model import provenance
from opgap.tasks.engine.model.eager import run_eager
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel
from opgap.tasks.engine.model.state import seed_everything, state_restored
from opgap.tasks.engine.model.user_code import function_in, import_source


def load_model(model: ModelConfig) -> LoadedApp:
    seed_everything()
    source = Source.parse(model.source)
    if model.generate:
        return load_generator(source, model, model.generate)
    loaders = {
        SourceKind.PT2: load_pt2,
        SourceKind.ETRECORD: _load_etrecord,
        SourceKind.TIMM: hubs.load_timm,
        SourceKind.TORCHVISION: hubs.load_torchvision,
        SourceKind.HF: hubs.load_hf,
    }
    if loader := loaders.get(source.kind):
        app = LoadedApp.of(ready_to_ship(loader(source, model)))
    else:
        function = function_in(import_source(model.source, str(model.import_path)), source)
        try:
            inspect.signature(function).bind()
        except TypeError as error:
            raise ModelError(
                f"opgap calls {source.function}() with no arguments: {error}."
            ) from None
        app = as_app(function(), f"{source.function}() returned")
    return with_tokenizer(app, model)


def with_tokenizer(app: LoadedApp, model: ModelConfig) -> LoadedApp:
    (name, first), *_ = app.methods.items()
    if model.tokenizer and first.tokenizer is None:
        app.methods[name] = replace(first, tokenizer=hubs.load_tokenizer(model.tokenizer))
    return app


def as_app(built: Any, said: str) -> LoadedApp:
    """From `(module, inputs)` or an `opgap.Model`. `said` leads up to what was given instead."""
    if not isinstance(built, methods.Model):
        return LoadedApp.of(_as_method(built, said))
    names = [*built.methods]
    if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise ModelError("An opgap.Model needs methods, with names such as 'encode'.")
    for name in built.dynamic_shapes.keys() - {*names}:
        raise ModelError(f"dynamic_shapes: there is no method '{name}'. {suggest(name, names)}")
    loaded = {name: _as_method(it, f"The method '{name}' is") for name, it in built.methods.items()}
    for name, shapes in built.dynamic_shapes.items():
        loaded[name] = _exported_with(loaded[name], shapes)
    return LoadedApp(loaded, [built.drive] if built.drive else [])


def _load_etrecord(source: Source, model: ModelConfig) -> LoadedModel:
    # Only now, since ExecuTorch's devtools take a second to import.
    from opgap.tasks.engine.execute.dumps.importing import load_recorded_model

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


def _as_method(built: Any, said: str) -> LoadedModel:
    match built:
        case (MethodType(__self__=torch.nn.Module()) as function, *rest):
            return _as_method((_with_forward(function), *rest), said)
        case (torch.nn.Module() as module, inputs):
            return ready_to_ship(LoadedModel(module, *split_arguments(module, inputs)))
        case (torch.nn.Module() as module, tuple() | list() as args, Mapping() as kwargs):
            return ready_to_ship(LoadedModel(module, tuple(args), dict(kwargs)))
    raise ModelError(
        f"{said} {type(built).__name__}. It must be (module, example inputs), as in:"
        " return model.eval(), (torch.randn(1, 3, 224, 224),)"
    )


def _with_forward(method: MethodType) -> torch.nn.Module:
    """Its module, with the same layers and buffers under the same names."""
    owner: Any = method.__self__
    if method.__name__ == "forward":
        return cast(torch.nn.Module, owner)
    waiting = [method.__func__]

    @functools.wraps(method.__func__)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not waiting:
            # The method calls its own module.
            return type(owner).forward(self, *args, **kwargs)
        try:
            return waiting.pop()(self, *args, **kwargs)
        finally:
            waiting.append(method.__func__)

    kind = type(type(owner).__name__, (type(owner),), {"forward": forward})
    alike: torch.nn.Module = object.__new__(kind)
    vars(alike).update(vars(owner))
    return alike


def _exported_with(loaded: LoadedModel, shapes: Any) -> LoadedModel:
    module = loaded.model
    assert isinstance(module, torch.nn.Module)
    run_eager(module, *copy.deepcopy((loaded.args, loaded.kwargs)))
    with provenance.keeping_helper_frames(), state_restored(module):
        program = torch.export.export(module, loaded.args, loaded.kwargs, dynamic_shapes=shapes)
    return replace(loaded, model=program, eager=module)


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
