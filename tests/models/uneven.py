"""Small models of which some parts bear quantization far worse than others."""

import torch
from torch import nn

from tests.models.cases import Apply, seeded


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.faint = nn.Embedding(512, 128), nn.Linear(128, 128)
        self.spiky, self.head = nn.Linear(128, 128), nn.Linear(128, 32)
        self.register_buffer("gains", torch.tensor([300.0] + [1.0] * 127))
        self.spiky.weight.data /= self.gains

    def forward(self, ids):
        x = self.embedding(ids)
        return self.head(self.spiky(x * self.gains) + self.faint(x) / 100)


@seeded
def tokens():
    return Tokens(), (torch.zeros(1, 12, dtype=torch.long),)


@seeded
def convolutions():
    spike = torch.tensor([900.0] + [0.0] * 31)[:, None, None]
    there, back = Apply(lambda x: x + spike), Apply(lambda x: x - spike)
    first, last = nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)
    return nn.Sequential(first, there, back, last, nn.ReLU()), (torch.randn(1, 8, 8, 8),)


@seeded
def one_convolution():
    return nn.Conv2d(8, 128, 3), (torch.randn(1, 8, 8, 8),)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.LayerNorm(32), nn.Linear(64, 32)
        self.gate, self.up = nn.Linear(32, 64), nn.Linear(32, 64)
        nn.init.uniform_(self.norm.weight, 0.1, 10)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


@seeded
def gated():
    return Gated(), (torch.randn(4, 5, 32),)


@seeded
def separable():
    """Its channels are of very different sizes, and the largest meet ReLU6's top."""
    first = nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU6()
    second = nn.Conv2d(16, 16, 3, groups=16, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    gains = torch.logspace(-2, 1, 16)
    first[1].weight.data, second[0].weight.data = (
        gains,
        second[0].weight.data / gains[:, None, None, None],
    )
    return nn.Sequential(*first, *second, nn.Conv2d(16, 8, 1)), (torch.randn(1, 3, 12, 12),)


class Residual(Gated):
    def forward(self, x):
        y = self.norm(x)
        return y + self.down(self.up(y).tanh())


@seeded
def with_a_residual():
    return Residual(), (torch.randn(4, 32),)
