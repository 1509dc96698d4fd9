"""A model's dynamic dimensions, as the sweep file gives them."""

import contextlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from opgap.configs.errors import suggest
from opgap.configs.schema import Whole, as_list, problem

MOST_SIZES = 256
Size = dict[str, int]
"""A value for each dimension."""

_INTEGER: TypeAdapter[int] = TypeAdapter(Whole)
_EXTENT = re.compile(r"(?:([1-9]\d*)\*)?([^\W\d]\w*)(?:\*([1-9]\d*))?([+-]\d+)?")


class Extent(NamedTuple):
    """An axis's length, or an integer argument's value: scale × dim + offset."""

    dim: str
    scale: int = 1
    offset: int = 0

    @classmethod
    def parse(cls, text: str) -> "Extent":
        found = _EXTENT.fullmatch(text.replace(" ", ""))
        if not found:
            raise problem(f"'{text}' is no size. Write a number, a name from 'dims', or 2*name+1.")
        before, dim, after, offset = found.groups()
        return cls(dim, int(before or 1) * int(after or 1), int(offset or 0))

    def at(self, size: Mapping[str, int]) -> int:
        return self.scale * size[self.dim] + self.offset

    def dim_for(self, length: int) -> int:
        """The least value of the dimension at which the axis holds `length`."""
        return -((self.offset - length) // self.scale)

    def __str__(self) -> str:
        scale = f"{self.scale}*" if self.scale != 1 else ""
        return f"{scale}{self.dim}{f'{self.offset:+}' if self.offset else ''}"


def _as_pair(value: Any) -> Any:
    if isinstance(value, dict):
        by_key = {key.lower(): bound for key, bound in value.items()}
        value = [by_key["min"], by_key["max"]] if by_key.keys() == {"min", "max"} else None
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise problem("give its least and its greatest value, as in [2, 128].")
    return value


def _in_order(bounds: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= bounds[0] < bounds[1] or bounds[1] < 2:
        raise problem("give its least value, then a greater one of at least 2, as in [2, 128].")
    return bounds


def _whole(value: Any) -> int | None:
    """A sweep file's numbers arrive as text."""
    with contextlib.suppress(ValidationError):
        return _INTEGER.validate_python(value)
    return None


def _as_shape(value: Any) -> Any:
    axes = [axis if (number := _whole(axis)) is None else number for axis in as_list(value)]
    is_list = isinstance(value, list | tuple)
    for axis in axes:
        if isinstance(axis, str):
            Extent.parse(axis)
        elif not (is_list and isinstance(axis, int)):
            raise problem("write a list of numbers and names, or one name for an int argument.")
    return axes if is_list else value


def _as_sizes(value: Any) -> Any:
    """A mapping of lists stands for every combination."""
    if isinstance(value, dict):
        choices = [as_list(listed) for listed in value.values()]
        if math.prod(map(len, choices)) > MOST_SIZES:
            raise problem(f"these make more than {MOST_SIZES} combinations. List fewer.")
        value = [dict(zip(value, picks, strict=True)) for picks in itertools.product(*choices)]
    for size in as_list(value):
        if None in map(_whole, size.values() if isinstance(size, dict) else [size]):
            raise problem("list whole numbers, as in [2, 7, 128], or mappings like {length: 7}.")
    return as_list(value)


Bounds = Annotated[tuple[Whole, Whole], BeforeValidator(_as_pair), AfterValidator(_in_order)]
Shape = Annotated[tuple[int | str, ...] | str, BeforeValidator(_as_shape)]
Sizes = Annotated[
    tuple[Whole | dict[str, Whole], ...], BeforeValidator(_as_sizes), Field(max_length=MOST_SIZES)
]


def check_shapes(dims: Mapping[str, Bounds], shapes: Mapping[str, Shape]) -> None:
    unused = dict(dims)
    for argument, shape in shapes.items():
        for extent in (Extent.parse(axis) for axis in as_list(shape) if isinstance(axis, str)):
            if extent.dim not in dims:
                advice = (
                    suggest(extent.dim, dims) if dims else f"Add 'dims: {{{extent.dim}: [2, 64]}}'."
                )
                raise problem(f"'{extent.dim}' is not in 'dims'. {advice}", "shapes", argument)
            least = extent.at({extent.dim: dims[extent.dim][0]})
            if least < 1 and not isinstance(shape, str):
                message = (
                    f"an axis would have length {least}. Raise '{extent.dim}' to start higher."
                )
                raise problem(message, "dims", extent.dim)
            unused.pop(extent.dim, None)
    for dim in unused:
        message = f"no argument has '{dim}'. Say which does, as in 'shapes: {{ids: [1, {dim}]}}'."
        raise problem(message, "dims", dim)


def named_sizes(listed: Sequence[int | Size], dims: Mapping[str, Bounds]) -> list[Size]:
    """The listed sizes, each by its dimensions' names. Raises ValueError."""
    if listed and not dims:
        raise ValueError("the model has no dynamic dimension. Give 'dims' and 'shapes'.")
    named = []
    for size in listed:
        if isinstance(size, int) and len(dims) > 1:
            example = ", ".join(f"{dim}: {low}" for dim, (low, _) in dims.items())
            raise ValueError(f"the model has several dimensions. Name them, as in {{{example}}}.")
        named.append(dict.fromkeys(dims, size) if isinstance(size, int) else size)
        for dim, value in named[-1].items():
            if dim not in dims:
                raise ValueError(f"the model has no dimension '{dim}'. {suggest(dim, dims)}")
            if not dims[dim][0] <= value <= dims[dim][1]:
                low, high = dims[dim]
                raise ValueError(f"{dim} {value} is outside its bounds, {low} to {high}.")
    return named


def size_text(size: Mapping[str, int]) -> str:
    return " ".join(f"{dim}={value}" for dim, value in size.items())
