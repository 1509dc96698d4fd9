"""Fits one of the catalog's calls to another tensor, and varies its arguments."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch

from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.searches.hunt.catalog import DTYPES
from opgap.tasks.searches.hunt.graphs import Graph, Value, parameters_of

Shape = tuple[int, ...]
SIZES = (1, 1, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12)
_NEW_SHAPES = ("size", "shape")
# Other values of these are no inference, or make every result arbitrary.
_FIXED = ("training", "train", "use_input_stats", "dropout_p", "eps", "sorted", "implicit")
# Numbers that stand for a choice.
_CODES = ("reduction", "mode", "interpolation_mode", "padding_mode", "momentum")


class Fitting:
    """Takes the sizes of a sample's tensor to those of the one in its place."""

    def __init__(self, old: Shape, new: Shape, draw: random.Random) -> None:
        self._old, self._new, self._draw = old, new, draw
        pairs = [*zip(old[::-1], new[::-1], strict=False)]
        self._sizes = dict(draw.sample(pairs, len(pairs)))

    def shape(self, own: Shape) -> Shape:
        draw = self._draw
        if own != self._old:
            return tuple(map(self._size, own))
        if draw.random() < 0.7:
            return self._new
        broadcast = self._new[draw.randint(0, len(self._new)) :]
        return tuple(draw.choice([1, it, it]) for it in broadcast)

    def argument(self, name: str, value: Any) -> Any:
        if not (isinstance(value, list) and all(type(it) is int for it in value)):
            return self._size(value) if "groups" in name and value > 1 else value
        if name in _NEW_SHAPES and math.prod(value) == math.prod(self._old):
            return _factors(math.prod(self._new), self._draw)
        if sorted(value) == [*range(len(self._old))] and "dim" in name:
            return self._draw.sample(range(len(self._new)), len(self._new))
        return [*self._new[-len(value) :]] if tuple(value) == self._old[-len(value) :] else value

    def _size(self, size: int) -> int:
        if size not in self._sizes:
            self._sizes[size] = self._draw.choice([size, size, *SIZES[:5], *[32] * (size > 3)])
        # Two axes of one size may have nothing to do with each other.
        chance = self._draw.random()
        return (
            self._sizes[size]
            if chance < 0.7
            else size
            if chance < 0.85
            else self._draw.choice([1, *self._new])
        )


def _factors(count: int, draw: random.Random) -> list[int]:
    sizes = []
    for _ in range(draw.randint(0, 3)):
        sizes.append(draw.choice([it for it in range(1, 17) if count % it == 0]))
        count //= sizes[-1]
    return draw.sample([*sizes, draw.choice([count, count, -1])], len(sizes) + 1)


def varied(
    op: str, arguments: dict[str, Any], samples: Sequence[Graph], rank: int, draw: random.Random
) -> dict[str, Any]:
    """With one that is no tensor changed: to its default, to another sample's, or at random."""
    free = [
        it
        for it in parameters_of(op)
        if it.name not in _FIXED and not ("Tensor" in str(it.type) and _is_tensor(it, arguments))
    ]
    if not free:
        return arguments
    parameter, chance = draw.choice(free), draw.random()
    name, others = parameter.name, {k: it for k, it in arguments.items() if k != parameter.name}
    if chance < 0.15 and parameter.has_default_value():
        return others
    borrowed = draw.choice(samples).steps["step"].arguments.get(name)
    old = arguments.get(name, parameter.default_value)
    if borrowed is not None and (chance < 0.35 or old in (None, [])) and not _has_values(borrowed):
        return {**others, name: borrowed}
    if name in _CODES:
        return arguments
    return {**others, name: _changed(name, old, str(parameter.real_type), rank, draw)}


def _is_tensor(parameter: Any, arguments: dict[str, Any]) -> bool:
    return arguments.get(parameter.name) is None or _has_values(arguments[parameter.name])


def _has_values(argument: Any) -> bool:
    return any(isinstance(it, Value) for it in pytree.tree_leaves(argument))


def _changed(name: str, old: Any, kind: str, rank: int, draw: random.Random) -> Any:
    if isinstance(old, list):
        if draw.random() < 0.4:
            return [_changed(name, old[0], kind, rank, draw)] * len(old) if old else old
        return [draw.choice([it, _changed(name, it, kind, rank, draw)]) for it in old]
    if "ScalarType" in kind:
        return draw.choice(DTYPES)
    if "MemoryFormat" in kind:
        return draw.choice([torch.channels_last, torch.contiguous_format])
    if isinstance(old, bool) or "bool" in kind:
        return not old
    if "List" in kind and old is None:
        return None
    return _number(name, old, kind, rank, draw)


def _number(name: str, old: Any, kind: str, rank: int, draw: random.Random) -> Any:
    if "dim" in name and "int" in kind:
        return draw.randrange(-rank, rank) if rank else 0
    if "int" in kind.lower():
        return draw.choice([-2, -1, 0, 1, 1, 2, 2, 3, 4, (old or 0) + 1])
    if isinstance(old, int | float) or "number" in kind or "float" in kind:
        if (
            "int" not in kind.lower()
            and ("number" in kind or "Tensor" in kind)
            and draw.random() < 0.3
        ):
            return draw.choice([-3, -2, -1, 0, 1, 2, 3])
        return draw.choice(
            [0.0, 0.5, 1.0, 2.0, *(round(draw.uniform(it, 3), 2) for it in (-3, -3, 0))]
        )
    return old


def redrawn(
    sample: torch.Tensor, shape: Shape, dtype: torch.dtype, draw: random.Random
) -> torch.Tensor:
    """Of the sample's sign and bounds, which is how it keeps to an operator's domain."""
    random_ = torch.Generator().manual_seed(draw.getrandbits(32))
    low, high = (float(it) for it in sample.nan_to_num(0, 1, -1).double().aminmax())
    if dtype == torch.bool:
        return torch.rand(shape, generator=random_) < 0.5
    if not dtype.is_floating_point:
        if not sample.is_floating_point() and shape == sample.shape:
            return sample.to(dtype)
        return torch.randint(math.floor(low), math.ceil(high) + 1, shape, generator=random_).to(
            dtype
        )
    uniform = torch.rand(shape, generator=random_, dtype=dtype)
    if low >= 0 and sample.numel() > 1:
        return uniform * 0.9 + 0.05 if high <= 1 else uniform * 2 + min(low, 1) + 0.1
    if max(-low, high) <= 1 and sample.numel() > 2:
        return uniform * 1.8 - 0.9
    return torch.randn(shape, generator=random_, dtype=dtype) * draw.choice([1, 1, 3])
