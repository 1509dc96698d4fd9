"""How an input lies in memory. A program declares that, and is called with it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from opgap.artifacts.facts import Argument
from opgap.tasks.compat.pytorch import is_non_overlapping_and_dense_or_false


def layout_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The fields of an `Argument`. A tensor with gaps gets the dense layout of its order."""
    shape, strides = ([*map(_as_traced, it)] for it in (tensor.shape, tensor.stride()))
    # By its strides: with one channel, both layouts hold the same bytes but export differently.
    is_last = tensor.dim() in (4, 5) and tensor.dim_order()[-1] == 1
    usual = torch.empty_permuted(shape, _usual_order(len(shape), is_last), device="meta").stride()
    is_usual = _declared(strides) == _declared(usual) or 0 in (*shape, *strides)
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], -shape[axis]))
    return {"channels_last": is_last, "dim_order": None if is_usual else tuple(order)}


def is_dense(tensor: torch.Tensor) -> bool:
    return bool(is_non_overlapping_and_dense_or_false(tensor))


def lay_out(
    arguments: Sequence[Argument], tensors: Iterable[torch.Tensor], cast_to: str | None = None
) -> tuple[Any, ...]:
    """A program's flat inputs: fresh tensors in the layout that it expects, and its constants."""
    remaining = iter(tensors)
    values: list[Any] = []
    for argument in arguments:
        if argument.dtype is None:
            values.append(argument.constant)
            continue
        tensor = next(remaining)
        order = argument.dim_order or _usual_order(tensor.dim(), argument.channels_last)
        dtype = getattr(torch, cast_to) if cast_to and tensor.is_floating_point() else tensor.dtype
        values.append(torch.empty_permuted(tensor.shape, order, dtype=dtype).copy_(tensor))
    return tuple(values)


def misplaced(argument: Argument, tensor: torch.Tensor) -> Iterator[str]:
    """A warning, if its elements do not lie where a program with this argument looks for them."""
    order = argument.dim_order or _usual_order(tensor.dim(), argument.channels_last)
    if not tensor.permute(order).is_contiguous():
        yield (
            f"'{argument.name}' comes with other strides than its example, which ExecuTorch may"
            " misread or refuse. opgap copied it into the example's layout, and so must your app."
        )


def _usual_order(rank: int, is_channels_last: bool) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if is_channels_last else tuple(range(rank))


def _declared(strides: Sequence[int]) -> list[int]:
    """ExecuTorch sorts by stride, so even that of an axis of length 1 counts."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _as_traced(size: int | torch.SymInt) -> int:
    """One that depends on data counts as more than 1."""
    return size if isinstance(size, int) else int(size.node.hint or 2)
