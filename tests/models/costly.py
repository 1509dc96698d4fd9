"""Models that XNNPACK takes only in part."""

from collections import OrderedDict

import torch
from torch import nn


def with_group_norm():
    """The last convolution has 24 times the arithmetic of the first, and the most weights."""
    layers = nn.Conv2d(3, 32, 3), nn.GroupNorm(8, 32), nn.ReLU(), nn.Conv2d(32, 32, 5)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 32, 32),)


def with_gates():
    """In fp16, each hard sigmoid is computed in float32."""
    layers = (it for _ in range(2) for it in (nn.Conv2d(4, 4, 1), nn.Hardsigmoid()))
    return nn.Sequential(*layers, nn.Conv2d(4, 4, 1)).eval(), (torch.randn(1, 4, 8, 8),)


def in_blocks():
    """XNNPACK takes only a part of a log-sigmoid."""
    block = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4))
    layers = OrderedDict({"<b>": block, "middle": nn.Conv2d(4, 4, 1), "end": nn.LogSigmoid()})
    return nn.Sequential(layers).eval(), (torch.randn(2, 3, 8, 8),)


class _ManyFallbacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x):
        x = self.conv(x).tanh() / 2
        each = torch.acos, torch.asin, torch.atan, torch.sinh, torch.cosh, torch.erf, torch.tan
        each += torch.expm1, torch.log1p, torch.atanh, torch.asinh, torch.sign
        return torch.cat([it(x) for it in each]).cumsum(1)


def with_many_fallbacks():
    return _ManyFallbacks().eval(), (torch.randn(1, 3, 32, 32),)
