"""How a delegate holds a tensor inside itself."""

from collections.abc import Sequence

import torch

from opgap.artifacts.formats import Record


class Encoding(Record):
    scale: float
    zero_point: int
    low: int
    high: int

    def quantize(self, values: torch.Tensor) -> torch.Tensor:
        return ((values.double() / self.scale).round() + self.zero_point).clamp(self.low, self.high)

    def dequantize(self, integers: torch.Tensor) -> torch.Tensor:
        return (integers.double() - self.zero_point) * self.scale


class NativeTensor(Record):
    """A tensor that a delegate dumps from its inside."""

    name: str
    et_debug_handle: int | None
    """None for one that the backend added."""
    output_index: int = 0
    shape: Sequence[int] = ()
    axis_order: Sequence[int] | None = None
    """How the dump permutes it. Empty if it does not, and None if that is not known."""
    encoding: Encoding | None = None
