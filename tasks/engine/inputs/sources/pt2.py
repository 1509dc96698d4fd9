"""Models that were saved with torch.export.save."""

import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opgap.configs.models import ModelConfig
from opgap.configs.sources import Source
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.graphs.nesting import stand_in_for_classes
from opgap.tasks.graphs.operators import call_nodes, is_training
from opgap.tasks.graphs.saving import input_values, read_program, size_bounds

_UNBOUNDED_EXAMPLE_SIZE = 8
_TRAINING = (
    "The program was exported in training mode. Call .eval() on the model, and export it again."
)


def load_pt2(source: Source, model: ModelConfig) -> LoadedModel:
    path = Path(source.location)
    if not zipfile.is_zipfile(path):
        raise ModelError(f"{path.name} is damaged or not a .pt2. Save it with torch.export.save().")
    try:
        stand_in_for_classes(_nestings(path))
        program = read_program(path.with_name, path.name)
    except Exception as error:
        raise ModelError(
            f"torch {torch.__version__} cannot load {path.name}; the log says why. If it uses your"
            " own operators or input classes, give the model as file.py:function."
        ) from error
    return as_loaded(program)


def as_loaded(program: ExportedProgram) -> LoadedModel:
    warnings = (_TRAINING,) if any(map(is_training, call_nodes(program.graph_module))) else ()
    if program.example_inputs is not None:
        args, kwargs = program.example_inputs
        return LoadedModel(program, args, kwargs, warnings=warnings)
    leaves = [_random_like(program, value) for value in input_values(program)]
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return LoadedModel(program, args, kwargs, example_is_random=True, warnings=warnings)


def _nestings(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        graphs = [
            json.loads(archive.read(name))
            for name in archive.namelist()
            if Path(name).match("models/*.json")
        ]
    signatures = (
        call["signature"] for graph in graphs for call in graph["graph_module"]["module_call_graph"]
    )
    return [found[side] for found in signatures if found for side in ("in_spec", "out_spec")]


def _random_like(program: ExportedProgram, value: Any) -> Any:
    def choose(size: int | torch.SymInt) -> int:
        low, high = size_bounds(program, size)
        traced = size.node.hint if isinstance(size, torch.SymInt) else size
        return int(traced or max(low, _UNBOUNDED_EXAMPLE_SIZE)) if high is None else high

    if not isinstance(value, torch.Tensor):
        return choose(value) if isinstance(value, torch.SymInt) else value
    shape = [choose(size) for size in value.shape]
    if value.is_floating_point():
        return torch.randn(shape).to(value.dtype)
    # 0 and 1 are valid as indices and as masks.
    return torch.randint(0, 2, shape).to(value.dtype)
