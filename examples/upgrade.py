"""A model that ExecuTorch 1.4 cannot run, and 1.6 can."""

import torch
from torch import nn


def cropping():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3), nn.Dropout(), nn.ZeroPad2d((-1, 1, 0, -2)), nn.Conv2d(6, 4, 1)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 13, 13),)
