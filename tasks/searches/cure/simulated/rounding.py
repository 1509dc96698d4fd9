"""What quantizing does to a float tensor, and a hook for the gradient that reaches one."""

from collections.abc import Callable
from typing import Any

import torch

_INT8_STEPS = 255


def rounded(tensor: torch.Tensor, scale: Any, zero_point: Any, low: int, high: int) -> torch.Tensor:
    steps: torch.Tensor = (tensor / scale).round_().add_(zero_point).clamp_(low, high)
    return steps.sub_(zero_point).mul_(scale)


def rounded_dynamically(tensor: torch.Tensor, axes: tuple[int, ...] = (-1,)) -> torch.Tensor:
    """To 8 bits, with one scale along these axes: by default, for each token."""
    low, high = tensor.amin(axes, True).clamp(max=0), tensor.amax(axes, True).clamp(min=0)
    scale = ((high - low) / _INT8_STEPS).clamp(min=torch.finfo(torch.float32).eps)
    return rounded(tensor, scale, (-low / scale).round(), 0, _INT8_STEPS)


def watched(tensor: torch.Tensor, note: Callable[[torch.Tensor], None]) -> torch.Tensor:
    if not (torch.is_grad_enabled() and tensor.is_floating_point()):
        return tensor
    tensor = tensor + torch.zeros((), requires_grad=True)
    tensor.register_hook(note)
    return tensor
