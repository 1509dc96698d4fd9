"""Makes a sample of another size, and chooses the sizes that are worth trying."""

from collections.abc import Mapping, Sequence

import torch

from opgap.artifacts.facts import Argument
from opgap.configs.dims import Bounds, Size

# GPUs pack 4 elements into a texel, and vector kernels work on 8 or more at a time.
_AROUND_MULTIPLES = (3, 4, 5, 7, 8, 9)
_BLOCK = 8


def resize(
    arguments: Sequence[Argument], sample: Sequence[torch.Tensor], size: Size
) -> list[torch.Tensor]:
    """Cut, or lengthened with its own elements, so that ids stay valid and masks stay in step."""
    resized = []
    for argument, tensor in zip((it for it in arguments if it.dtype), sample, strict=True):
        if argument.number:
            tensor = torch.tensor(argument.number.at(size))
        for axis, extent in argument.extents.items():
            if (
                "pos" in argument.name.lower()
                and axis == tensor.dim() - 1
                and _counts_from_zero(tensor)
            ):
                tensor = tensor[..., :1] + torch.arange(extent.at(size), dtype=tensor.dtype)
            else:
                tensor = tensor.index_select(axis, _positions(tensor.shape[axis], extent.at(size)))
        resized.append(tensor)
    return resized


def _counts_from_zero(tensor: torch.Tensor) -> bool:
    """Positions go on counting, since a cache with two writes to one row has no right answer."""
    return not tensor.is_floating_point() and bool((tensor == torch.arange(tensor.shape[-1])).all())


def _positions(have: int, want: int) -> torch.Tensor:
    # At random, since a repeated pattern would hide a kernel that reads at the wrong offset.
    extra = torch.randint(have, (max(want - have, 0),), generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.arange(min(have, want)), extra])


def extremes(dims: Mapping[str, Bounds]) -> tuple[Size, Size]:
    """The largest size and the smallest."""
    largest, smallest = ({dim: bounds[side] for dim, bounds in dims.items()} for side in (1, 0))
    return largest, smallest


def awkward_sizes(dims: Mapping[str, Bounds]) -> list[Size]:
    """Every dimension moves at once, out of step, so that their number does not multiply."""
    lists = {dim: _awkward_values(*bounds) for dim, bounds in dims.items()}
    return [
        {
            dim: values[(turn + shift) % len(values)]
            for shift, (dim, values) in enumerate(lists.items())
        }
        for turn in range(max(map(len, lists.values())))
    ]


def _awkward_values(low: int, high: int) -> list[int]:
    base = 0 if low < _AROUND_MULTIPLES[1] else (low + 1) // _BLOCK * _BLOCK
    middle = (low + high) // 2 // _BLOCK * _BLOCK
    near = {base + step for step in _AROUND_MULTIPLES} | {middle + 1, high - 1}
    return sorted(value for value in near if low < value < high) or [low, high]
