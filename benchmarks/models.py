"""Models whose size a benchmark chooses."""

import torch
from torch import nn

Built = tuple[nn.Module, tuple[torch.Tensor]]


def chain(operators: int, width: int = 32, rows: int = 8) -> Built:
    pairs = ((nn.Linear(width, width), nn.Tanh()) for _ in range(operators // 2))
    layers = [layer for pair in pairs for layer in pair]
    for linear in layers[::2]:
        # So that the signal neither fades nor saturates.
        nn.init.orthogonal_(linear.get_parameter("weight"), gain=1.1)
    return nn.Sequential(*layers).eval(), (torch.randn(rows, width),)


def tiny() -> Built:
    return chain(2)


def operators_100() -> Built:
    return chain(100)


def operators_1000() -> Built:
    return chain(1000)


def small_tensors() -> Built:
    """64 tensors of 160 KB. Small ones give a file the most row groups."""
    return chain(64, width=64, rows=640)


def large_tensors() -> Built:
    """64 tensors of 16 MB."""
    return chain(64, width=64, rows=65536)


def with_group_norm() -> Built:
    layers = nn.Conv2d(3, 32, 3), nn.GroupNorm(8, 32), nn.ReLU(), nn.Conv2d(32, 32, 3)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 96, 96),)
