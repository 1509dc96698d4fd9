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


class _Block(nn.Module):
    """Eight operators."""

    def __init__(self, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(width), activation
        self.up, self.gate = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        gated = self.activation(self.up(normed)) * self.gate(normed).sigmoid()
        mixed: torch.Tensor = self.down(gated)
        return x + mixed


def crash_among_200() -> Built:
    """XNNPACK in ExecuTorch 1.6 fails on the PReLU of a sequence."""
    blocks = (_Block(32, nn.PReLU(6) if number == 16 else nn.GELU()) for number in range(25))
    return nn.Sequential(*blocks).eval(), (torch.randn(2, 6, 32),)


class _Recurrent(nn.Module):
    state: torch.Tensor

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.layers = chain(8, width)[0]
        self.register_buffer("state", torch.zeros(rows, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.state.mul_(0.5).add_(self.layers(x + self.state))
        return self.state.sum(-1)


def recurrent() -> Built:
    """Its input, its state and each tensor between them have 256 KB."""
    return _Recurrent(256, 256).eval(), (torch.randn(256, 256),)


def classifier() -> Built:
    layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*layers, *head).eval(), (torch.randn(1, 3, 96, 96),)
