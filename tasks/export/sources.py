"""Loads a model from any form of SOURCE."""

import contextlib
import inspect
import random
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opgap.configs.errors import suggest
from opgap.configs.sources import Source, SourceKind
from opgap.configs.sweep import Model
from opgap.tasks.export import hubs
from opgap.tasks.export.errors import ModelError
from opgap.tasks.export.loaded import LoadedModel
from opgap.tasks.export.user_code import import_source
from opgap.tasks.graphs.saving import input_values, size_bounds

_UNBOUNDED_EXAMPLE_SIZE = 8


def seed_everything() -> None:
    """A model with random weights is then the same model every night."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def load_model(model: Model) -> LoadedModel:
    seed_everything()
    source = Source.parse(model.source)
    loaders = {
        SourceKind.FILE: _call_function,
        SourceKind.MODULE: _call_function,
        SourceKind.PT2: _load_pt2,
        SourceKind.TIMM: hubs.load_timm,
        SourceKind.TORCHVISION: hubs.load_torchvision,
        SourceKind.HF: hubs.load_hf,
    }
    loaded = loaders[source.kind](source, model)
    if model.tokenizer and loaded.tokenizer is None:
        loaded = replace(loaded, tokenizer=hubs.load_tokenizer(model.tokenizer))
    return _in_eval_mode(loaded)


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
    module = import_source(model.source, str(model.import_path))
    function = getattr(module, source.function, None)
    if not callable(function):
        functions = (name for name, value in vars(module).items() if inspect.isfunction(value))
        raise ModelError(
            f"{source.location} has no function '{source.function}'."
            f" {suggest(source.function, functions)}"
        )
    match function():
        case (torch.nn.Module() as built, inputs):
            return LoadedModel(built, *_split_arguments(built, inputs))
        case (torch.nn.Module() as built, tuple() | list() as args, Mapping() as kwargs):
            return LoadedModel(built, tuple(args), dict(kwargs))
        case other:
            raise ModelError(
                f"{source.function}() returned {type(other).__name__}. It must return (module,"
                " example inputs), as in: return model.eval(), (torch.randn(1, 3, 224, 224),)"
            )


def _split_arguments(
    module: torch.nn.Module, inputs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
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


def _load_pt2(source: Source, model: Model) -> LoadedModel:
    path = Path(source.location)
    if not zipfile.is_zipfile(path):
        raise ModelError(f"{path.name} is damaged or no .pt2. Save it with torch.export.save().")
    with zipfile.ZipFile(path) as archive:
        graphs = (name for name in archive.namelist() if name.endswith(".json"))
        if any(b"transformers.modeling_outputs" in archive.read(name) for name in graphs):
            hubs.require("transformers.modeling_outputs", extra="hf")
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise ModelError(
            f"torch.export.load() cannot read {path.name}: {error}\nSave it with torch"
            f" {torch.__version__}. If it uses your own classes or operators, give the model as"
            " file.py:function."
        ) from error
    if program.example_inputs is not None:
        return LoadedModel(program, *program.example_inputs)
    leaves = [_random_like(program, value) for value in input_values(program)]
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return LoadedModel(program, args, kwargs, example_is_random=True)


def _random_like(program: ExportedProgram, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    bounds = (size_bounds(program, size) for size in value.shape)
    shape = [max(low, _UNBOUNDED_EXAMPLE_SIZE) if high is None else high for low, high in bounds]
    if value.is_floating_point():
        return torch.randn(shape).to(value.dtype)
    # 0 and 1 are valid as indices and as masks.
    return torch.randint(0, 2, shape).to(value.dtype)
