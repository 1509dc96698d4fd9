"""A model's arguments as a flat list, and the checks that each sample has to pass."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opgap.artifacts.results import Argument
from opgap.tasks.export.errors import InputError, ModelError
from opgap.tasks.export.loaded import LoadedModel
from opgap.tasks.graphs.saving import input_values, size_bounds
from opgap.tasks.graphs.tensors import dtype_name, lay_out

Sample = list[torch.Tensor]
"""One tensor for each tensor argument."""


@dataclass(frozen=True)
class Slot:
    """A tensor argument."""

    name: str
    example: torch.Tensor
    bounds: tuple[tuple[int, int | None], ...]

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.bounds) and all(
            low <= size <= (size if high is None else high)
            for size, (low, high) in zip(shape, self.bounds, strict=True)
        )

    @property
    def shape_text(self) -> str:
        sizes = (str(low) if low == high else f"{low}..{high or ''}" for low, high in self.bounds)
        return f"[{', '.join(sizes)}]"

    def accept(self, tensor: torch.Tensor, where: str) -> torch.Tensor:
        """The tensor in this argument's dtype. What would change its meaning is refused."""
        if not self.fits(tensor.shape):
            raise InputError(
                f"{where}: '{self.name}' has shape {list(tensor.shape)}, but the model takes"
                f" {self.shape_text}. Reshape it, or stack several samples on a new first axis."
            )
        wanted = self.example.dtype
        converted = tensor.to(wanted)
        is_exact = wanted.is_floating_point or torch.equal(converted.to(tensor.dtype), tensor)
        if not is_exact or tensor.is_complex() != wanted.is_complex:
            raise InputError(
                f"{where}: '{self.name}' holds {dtype_name(tensor.dtype)} values that do not fit"
                f" the model's {dtype_name(wanted)}. Save it as {dtype_name(wanted)}."
            )
        return converted


class Signature:
    def __init__(self, loaded: LoadedModel) -> None:
        inputs = with_dataclasses_registered((loaded.args, loaded.kwargs))
        paths, self._structure = pytree.tree_flatten_with_path(inputs)
        positional = _positional_names(loaded)
        program = loaded.model if isinstance(loaded.model, ExportedProgram) else None
        traced = input_values(program) if program else [leaf for _, leaf in paths]
        self.slots: list[Slot] = []
        arguments = []
        for (path, leaf), traced_leaf in zip(paths, traced, strict=True):
            name = _leaf_name(path, positional)
            arguments.append(_describe(name, leaf, traced_leaf))
            if isinstance(leaf, torch.Tensor):
                bounds: list[tuple[int, int | None]] = [(size, size) for size in leaf.shape]
                if program:
                    bounds = [size_bounds(program, size) for size in traced_leaf.shape]
                self.slots.append(Slot(name, leaf.detach().clone(), tuple(bounds)))
        self.arguments = tuple(arguments)
        self.program_arguments = tuple(
            Argument(name=argument.name) if isinstance(argument.constant, str) else argument
            for argument in arguments
        )
        """As the exported program takes them: with None for each string."""

    @property
    def example(self) -> Sample:
        return [slot.example for slot in self.slots]

    def nest(self, sample: Sample, half: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh `args` and `kwargs` for the model."""
        args, kwargs = pytree.tree_unflatten(lay_out(self.arguments, sample, half), self._structure)
        return args, kwargs


def with_dataclasses_registered(value: Any) -> Any:
    """Teaches export the dataclasses inside a value, which it would otherwise refuse."""
    for leaf in pytree.tree_leaves(value):
        if dataclasses.is_dataclass(leaf) and type(leaf) not in pytree.SUPPORTED_NODES:
            torch.export.register_dataclass(type(leaf))
        if dataclasses.is_dataclass(leaf):
            with_dataclasses_registered(leaf)
    return value


def path_text(path: Sequence[Any]) -> str:
    """A place in nested values, as in 'boxes.0'."""
    names = ("key", "name", "idx")
    return ".".join(
        str(next(getattr(step, name) for name in names if hasattr(step, name))) for step in path
    )


def _positional_names(loaded: LoadedModel) -> list[str]:
    if isinstance(loaded.model, ExportedProgram):
        signature = loaded.model.module_call_graph[0].signature
        return list(signature.forward_arg_names or []) if signature else []
    parameters = inspect.signature(loaded.model.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]


def _leaf_name(path: Sequence[Any], positional: list[str]) -> str:
    is_keyword, first, rest = path[0].idx == 1, path[1], path[2:]
    if is_keyword:
        return path_text(path[1:])
    name = positional[first.idx] if first.idx < len(positional) else f"arg{first.idx}"
    return f"{name}.{path_text(rest)}" if rest else name


def _describe(name: str, leaf: Any, traced: Any) -> Argument:
    if isinstance(leaf, torch.Tensor):
        return Argument(
            name=name, dtype=dtype_name(leaf.dtype), channels_last=_is_channels_last(traced)
        )
    if leaf is None or type(leaf) in (bool, int, float, str):
        return Argument(name=name, constant=leaf)
    hint = "Make it a plain dict." if isinstance(leaf, Mapping) else "Make it a tensor."
    raise ModelError(f"Export cannot take the {type(leaf).__name__} in argument '{name}'. {hint}")


def _is_channels_last(tensor: torch.Tensor) -> bool:
    # By its strides: with one channel, both layouts hold the same bytes but export differently.
    return tensor.dim() in (4, 5) and tensor.dim_order()[-1] == 1
