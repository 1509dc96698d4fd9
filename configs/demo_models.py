"""The demo's models. Each function returns (module, example inputs)."""

import torch
from torch import nn

Example = tuple[nn.Module, tuple[torch.Tensor]]


def classifier() -> Example:
    """Healthy on every target."""
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2, 2),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 10),
    )
    return model.eval(), (torch.randn(1, 3, 16, 16),)


def fractional_resize() -> Example:
    """ExecuTorch 1.6 lowers its resize to XNNPACK with no complaint, and gets it wrong."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.Sigmoid(),
        nn.Conv2d(8, 8, 3, padding=1, bias=False),
        nn.Upsample(scale_factor=1.7, mode="bilinear"),
        nn.Conv2d(8, 4, 1, bias=False),
    )
    return model.eval(), (torch.randn(1, 3, 9, 9) * 4,)
