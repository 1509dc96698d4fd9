"""The terms behind single outputs of a product or a convolution, and their sum in fp16."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

LEAST_NORMAL = torch.finfo(torch.float16).tiny
# XNNPACK's kernel for one row, or one pixel, keeps this many partial sums. Its others keep one.
_LANES_OF_ONE_ROW = 4


class Sums(NamedTuple):
    length: int
    factors: Callable[[Sequence[torch.Tensor]], tuple[torch.Tensor, torch.Tensor]]
    """For some outputs, given by an index for each axis, a row of inputs and one of weights."""
    source: torch.Tensor
    bias: torch.Tensor | None
    """It broadcasts to the output."""
    is_one_row: bool

    def errors(
        self, output: torch.Tensor, places: torch.Tensor, gains: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, int]:
        """What fp16 changes at these places of the flat output, and the length that is to blame.

        That is 0 if most of it comes from tiny factors. `gains` are folded into each channel.
        """
        index = torch.unravel_index(places, output.shape)
        inputs, weights = (it.float() for it in self.factors(index))
        bias = torch.zeros(()) if self.bias is None else self.bias.float()
        start = bias.expand(output.shape)[index]
        exact = start + (inputs * weights).sum(1)
        folded = weights if gains is None else weights * gains[index[1], None]
        products = flushed(inputs) * weights.masked_fill(folded.abs() < LEAST_NORMAL, 0)
        count = _LANES_OF_ONE_ROW if self.is_one_row else 1
        terms = torch.nn.functional.pad(products, (count, -self.length % count))
        terms[:, 0] = start
        lanes = terms.half().reshape(len(places), -1, count).numpy()
        with np.errstate(over="ignore", invalid="ignore"):
            # NumPy rounds each step of this to fp16, and those of a plain sum to float32.
            totals = np.add.accumulate(lanes, axis=1)[:, -1]
        # A sum that is not finite to begin with has another cause.
        errors = (torch.from_numpy(totals).float().sum(1) - exact).where(exact.isfinite(), 0.0)
        lost = (start + products.sum(1) - exact).nan_to_num(0, 0, 0)
        return errors, 0 if 2 * lost.norm() > errors.norm() else self.length


def flushed(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.masked_fill(value.abs() < LEAST_NORMAL, 0)
    return 0.0 if isinstance(value, float) and abs(value) < LEAST_NORMAL else value


def sums_of(operator: Any, args: Sequence[Any], output: Any) -> Sums | None:
    """None for an operator that adds nothing up in fp16."""
    aten = torch.ops.aten
    if operator is aten.convolution.default:
        return _of_convolution(output, *args)
    if operator is aten.addmm.default:
        return _of_product(args[1], args[2], args[0])
    return (
        _of_product(args[0], args[1]) if operator in (aten.mm.default, aten.bmm.default) else None
    )


def _of_product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> Sums:
    def factors(index: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        *batch, row, column = index
        return left[(*batch, row)], right.mT[(*batch, column)]

    return Sums(left.shape[-1], factors, left, bias, left.shape[-2] == 1)


def _of_convolution(
    output: torch.Tensor,
    image: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Sums:
    kernel, depth = weight.shape[2:], image.shape[1] // groups
    if is_transposed:
        weight = weight.unflatten(0, (groups, depth)).transpose(1, 2).flatten(0, 1)
    taps = torch.unravel_index(torch.arange(math.prod(kernel)), kernel)

    def factors(index: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        batch, channel, *position = index
        places, is_inside = [], torch.tensor(True)
        for axis, (at, tap) in enumerate(zip(position, taps, strict=True)):
            step, pad, gap = (it[axis % len(it)] for it in (stride, padding, dilation))
            place, size = at[:, None] * step - pad + tap * gap, image.shape[axis + 2]
            if is_transposed:
                reach = at[:, None] + pad - tap * gap
                place, is_inside = reach // step, is_inside & (reach % step == 0)
            is_inside = is_inside & (place >= 0) & (place < size)
            places.append(place.clamp(0, size - 1))
        # XNNPACK goes through the channels at one place of the kernel after another.
        grouped = image.unflatten(1, (groups, depth)).movedim(2, -1)
        group = channel // (len(weight) // groups)
        inputs = grouped[(batch[:, None], group[:, None], *places)] * is_inside[..., None]
        return inputs.flatten(1), weight[channel].movedim(1, -1).flatten(1)

    bias = None if bias is None else bias.reshape(-1, *[1] * len(kernel))
    # A transposed convolution with a stride takes one pixel at a time.
    is_one_pixel = math.prod(output.shape[2:]) == 1 or (is_transposed and max(stride) > 1)
    return Sums(depth * math.prod(kernel), factors, image, bias, is_one_pixel and depth > 1)
