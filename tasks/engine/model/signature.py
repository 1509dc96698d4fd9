"""A model's arguments as a flat list, and the checks that each sample has to pass."""

import bisect
import dataclasses
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from opgap.artifacts.facts import Argument
from opgap.configs.dims import Bounds, Extent, Size
from opgap.configs.models import ModelConfig
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.model.dynamic import NUMBER, as_declared, as_exported
from opgap.tasks.engine.model.errors import InputError, ModelError
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.graphs.layouts import is_dense, lay_out, layout_of
from opgap.tasks.graphs.saving import input_values
from opgap.tasks.graphs.sizes import extremes, resize
from opgap.tasks.graphs.tensors import as_tensor, dtype_name

Tensors = Sequence[torch.Tensor]
"""One call's: a tensor for each tensor argument."""


@dataclass(frozen=True)
class Slot:
    """A tensor argument."""

    name: str
    example: torch.Tensor
    lengths: tuple[range, ...]
    """What each axis may have."""

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.lengths) and all(
            size in allowed for size, allowed in zip(shape, self.lengths, strict=True)
        )

    def nearest(self, axis: int, length: int) -> int:
        """The least length of the axis that holds `length`, or else its greatest."""
        allowed = self.lengths[axis]
        return allowed[min(bisect.bisect_left(allowed, length), len(allowed) - 1)]

    @property
    def shape_text(self) -> str:
        return f"[{', '.join(map(_range_text, self.lengths))}]"

    def accept(self, tensor: torch.Tensor, where: str) -> torch.Tensor:
        """The tensor in this argument's dtype. What would change its meaning is refused."""
        if not self.fits(tensor.shape):
            advice = "Reshape it, or stack several samples on a new first axis."
            if tensor.dim() == len(self.lengths) and any(len(it) > 1 for it in self.lengths):
                advice = "Leave the sample out, or export with wider bounds."
            raise InputError(
                f"{where}: '{self.name}' has shape {list(tensor.shape)}, but the model takes"
                f" {self.shape_text}. {advice}"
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
    def __init__(self, loaded: LoadedModel, model: ModelConfig, prefix: str = "") -> None:
        """`prefix` names the method, as in 'encode.', where the model has several."""
        inputs = with_dataclasses_registered((loaded.args, loaded.kwargs))
        paths, self._structure = pytree.tree_flatten_with_path(inputs)
        self._positional = _positional_names(loaded)
        leaves = {_leaf_name(path, self._positional): leaf for path, leaf in paths}
        if isinstance(loaded.model, ExportedProgram):
            traced = input_values(loaded.model)
            self.dynamism = as_exported(loaded.model, leaves, prefix)
        else:
            traced = list(leaves.values())
            shapes = {
                it: model.shapes[like]
                for it, like in loaded.shaped_like.items()
                if like in model.shapes
            }
            shapes |= {key.removeprefix(prefix): it for key, it in model.shapes.items()}
            own = {name: it for name, it in (shapes | loaded.shapes).items() if name in leaves}
            self.dynamism = as_declared(model.dims | loaded.dims, own, leaves)
        self.dims = self.dynamism.dims
        self.arguments = tuple(
            _describe(name, leaf, value, self.dynamism.extents.get(name, {}))
            for (name, leaf), value in zip(leaves.items(), traced, strict=True)
        )
        self.program_arguments = tuple(
            Argument(name=argument.name) if isinstance(argument.constant, str) else argument
            for argument in self.arguments
        )
        """As the exported program takes them: with None for each string."""
        self.warnings = [*self.dynamism.warnings, *_example_warnings(self.arguments, leaves)]
        self._tensors = [argument for argument in self.arguments if argument.dtype]
        example = [as_tensor(leaves[argument.name]).clone() for argument in self._tensors]
        if loaded.example_is_random or model.inputs:
            example = resize(self.arguments, example, self._clamped(self._measure(example)))
        self.example_size = self.size_of(example, "The example")
        self.traced_size = self._clamped(self.example_size, least=2)
        self.slots = [
            Slot(argument.name, tensor, self._lengths(argument, tensor))
            for argument, tensor in zip(self._tensors, example, strict=True)
        ]

    @property
    def example(self) -> Tensors:
        return [slot.example for slot in self.slots]

    @property
    def traced_example(self) -> Tensors:
        return resize(self.arguments, self.example, self.traced_size)

    def nest_plainly(self, leaves: Sequence[Any]) -> Any:
        """As `dynamic_shapes` wants them: with a list in place of each dataclass."""
        remaining = iter(leaves)

        def build(tree: pytree.TreeSpec) -> Any:
            if tree.is_leaf():
                return next(remaining)
            children = [build(child) for child in tree.children()]
            if tree.type not in pytree.BUILTIN_TYPES:
                return children
            return pytree.SUPPORTED_NODES[tree.type].unflatten_fn(children, tree.context)

        return build(self._structure)

    def nest(
        self, sample: Tensors, cast_to: str | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh `args` and `kwargs` for the model."""
        pairs = zip(self.arguments, lay_out(self.arguments, sample, cast_to), strict=True)
        leaves = [int(value) if argument.number else value for argument, value in pairs]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return args, kwargs

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any], where: str) -> list[Any]:
        """Those of a call, in the order of `arguments`, whether it names them or not."""
        paths, _ = pytree.tree_flatten_with_path(
            with_dataclasses_registered((tuple(args), dict(kwargs)))
        )
        given = {_leaf_name(path, self._positional): leaf for path, leaf in paths}
        wanted = [argument.name for argument in self.arguments]
        if given.keys() != {*wanted}:
            raise InputError(
                f"{where} has the arguments ({', '.join(given)}), and the example"
                f" ({', '.join(wanted)}). Call it as its example does."
            )
        return [given[name] for name in wanted]

    def flatten(self, leaves: Sequence[Any], where: str) -> Tensors:
        """The opposite of `nest`, with copies of the tensors."""
        tensors = []
        for argument, leaf in zip(self.arguments, leaves, strict=True):
            if argument.dtype:
                tensors.append(as_tensor(leaf).clone())
            elif isinstance(leaf, torch.Tensor) or leaf != argument.constant:
                raise InputError(
                    f"{where}: export has fixed '{argument.name}' at the example's"
                    f" {argument.constant!r}. Make it a tensor."
                )
        for slot, tensor in zip(self.slots, tensors, strict=True):
            if not slot.fits(tensor.shape):
                raise InputError(
                    f"{where}: '{slot.name}' has shape {list(tensor.shape)}, but the method takes"
                    f" {slot.shape_text}. Say what varies with the opgap.Model's dynamic_shapes,"
                    " or with 'dims' and 'shapes'."
                )
        return self.complete(dict(zip(self._names, tensors, strict=True)), where)

    def complete(self, given: Mapping[str, torch.Tensor], where: str) -> Tensors:
        """An argument that is not given has the example's value, at the size of the others."""
        accepted = {
            slot.name: slot.accept(given[slot.name], where)
            for slot in self.slots
            if slot.name in given
        }
        size = {**self.example_size, **self._clamped(self._measure(map(accepted.get, self._names)))}
        rest = resize(self.arguments, self.example, size)
        sample = [
            accepted.get(name, tensor) for name, tensor in zip(self._names, rest, strict=True)
        ]
        self.size_of(sample, where)
        return sample

    def taken_from_the_example(self, given: Collection[str]) -> list[str]:
        """A warning for each other argument."""
        lacking = (slot.name for slot in self.slots if slot.name not in given)
        return [f"The input files have no '{name}', so the example's was used." for name in lacking]

    def size_of(self, sample: Tensors, where: str) -> Size:
        size = self._measure(sample)
        for name, extent, length in self._extents(sample):
            low, high = self.dims[extent.dim]
            if not low <= extent.dim_for(length) <= high:
                raise InputError(
                    f"{where}: '{name}' has {extent} = {length}, and {extent.dim} may be {low} to"
                    f" {high}. Use a size inside the bounds, or widen them."
                )
            if extent.at(size) != length:
                raise InputError(
                    f"{where}: '{name}' has {extent} = {length}, which does not go with"
                    f" {extent.dim} = {size[extent.dim]}. Axes that share a name vary together."
                )
        return size

    def number_bounds(self, argument: Argument) -> Bounds:
        assert argument.number is not None
        largest, smallest = extremes(self.dims)
        return argument.number.at(smallest), argument.number.at(largest)

    @property
    def _names(self) -> list[str]:
        return [argument.name for argument in self._tensors]

    def _extents(self, sample: Iterable[torch.Tensor | None]) -> Iterator[tuple[str, Extent, int]]:
        for argument, tensor in zip(self._tensors, sample, strict=True):
            if tensor is None:
                continue
            if argument.number:
                yield argument.name, argument.number, int(tensor)
            for axis, extent in argument.extents.items():
                yield argument.name, extent, tensor.shape[axis]

    def _measure(self, sample: Iterable[torch.Tensor | None]) -> Size:
        found: Size = {}
        for _, extent, length in self._extents(sample):
            found.setdefault(extent.dim, extent.dim_for(length))
        return {dim: found[dim] for dim in self.dims if dim in found}

    def _clamped(self, size: Size, least: int = 0) -> Size:
        return {
            dim: min(max(value, self.dims[dim][0], least), self.dims[dim][1])
            for dim, value in size.items()
        }

    def _lengths(self, argument: Argument, example: torch.Tensor) -> tuple[range, ...]:
        largest, smallest = extremes(self.dims)
        lengths = [range(length, length + 1) for length in example.shape]
        for axis, extent in argument.extents.items():
            lengths[axis] = range(extent.at(smallest), extent.at(largest) + 1, extent.scale)
        return tuple(lengths)


def _range_text(allowed: range) -> str:
    steps = f" by {allowed.step}" if allowed.step > 1 else ""
    return str(allowed[0]) if len(allowed) == 1 else f"{allowed[0]}..{allowed[-1]}{steps}"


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


def _describe(name: str, leaf: Any, traced: Any, extents: dict[int, Extent]) -> Argument:
    if NUMBER in extents:
        return Argument(name=name, dtype="int64", number=extents[NUMBER])
    if isinstance(leaf, torch.Tensor):
        return Argument(
            name=name, dtype=dtype_name(leaf.dtype), extents=extents, **layout_of(traced)
        )
    if leaf is None or type(leaf) in (bool, int, float, str):
        return Argument(name=name, constant=leaf)
    hint = "Make it a plain dict." if isinstance(leaf, Mapping) else "Make it a tensor."
    raise ModelError(f"Export cannot take the {type(leaf).__name__} in argument '{name}'. {hint}")


def _example_warnings(arguments: Sequence[Argument], leaves: Mapping[str, Any]) -> Iterator[str]:
    """Where the example would serve the user's own export or call worse than it looks."""
    first_with: dict[int, str] = {}
    for argument in arguments:
        if not isinstance(leaf := leaves[argument.name], torch.Tensor):
            continue
        if (other := first_with.setdefault(id(leaf), argument.name)) != argument.name:
            yield (
                f"The example has one tensor for both '{other}' and '{argument.name}', from which"
                " torch.export makes a program that reads only one. opgap gave each a copy, and so"
                " must your export."
            )
        if not is_dense(leaf):
            yield (
                f"The example of '{argument.name}' is a slice or an expansion, which ExecuTorch"
                " refuses as an input. opgap passed a dense copy. Call .contiguous() on it."
            )
        elif argument.dim_order:
            yield (
                f"The example of '{argument.name}' has the strides {list(leaf.stride())}, which"
                " ExecuTorch may misread or refuse. opgap kept them, as your own export would."
            )
