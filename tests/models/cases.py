"""Small models that ExecuTorch 1.6.0 gets wrong, each with healthy operators around the fault."""

import torch
import torch.nn.functional as F
from torch import nn


class Apply(nn.Module):
    """Wraps a function so that it has a module path of its own."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def seeded(build):
    def wrapper():
        torch.manual_seed(0)
        module, inputs = build()
        return module.eval(), inputs

    return wrapper


def between_convs(*middle):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.Sigmoid(),
        nn.Conv2d(8, 8, 3, padding=1, bias=False),
        *middle,
        nn.Conv2d(8, 4, 1, bias=False),
    )


def image(size=16):
    return (torch.randn(1, 3, size, size) * 4,)


@seeded
def healthy():
    return between_convs(nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2, 2)), image()


@seeded
def fractional_resize():
    return between_convs(nn.Upsample(scale_factor=1.7, mode="bilinear")), image(9)


@seeded
def clamp_then_relu():
    return between_convs(nn.Hardtanh(-0.05, 0.05), nn.ReLU()), image()


@seeded
def wrapped_index():
    model = nn.Sequential(
        Apply(lambda ids: ids - 5),
        Apply(lambda ids: ids % 7),
        Apply(lambda ids: ids.float()),
        nn.Linear(12, 4),
    )
    return model, (torch.arange(24).reshape(2, 12) % 11,)


@seeded
def prelu_on_sequence():
    return nn.Sequential(nn.Linear(8, 8), nn.PReLU(6), nn.Linear(8, 4)), (torch.randn(2, 6, 8),)


@seeded
def prelu_twice_among_many():
    layers = [layer for _ in range(20) for layer in (nn.Linear(8, 8), nn.Tanh())]
    layers[15], layers[31] = nn.PReLU(6), nn.PReLU(6)
    return nn.Sequential(*layers), (torch.randn(2, 6, 8),)


@seeded
def grey_channels_last():
    model = nn.Sequential(nn.Conv2d(1, 6, 1), nn.Sigmoid())
    return model, (torch.randn(1, 1, 9, 4).to(memory_format=torch.channels_last),)


@seeded
def ceil_mode_pool():
    return between_convs(nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)), image(8)


@seeded
def truncating_division():
    divide = Apply(lambda x: torch.div(x * 9, x.abs() + 1, rounding_mode="trunc"))
    return nn.Sequential(nn.Linear(12, 12), divide, nn.Linear(12, 4)), (torch.randn(4, 12),)


@seeded
def pool_without_stride():
    return between_convs(Apply(lambda x: F.max_pool2d(x, 2))), image()


@seeded
def gated_product():
    layers = nn.Conv2d(3, 8, 3, padding=1), Apply(lambda x: x * torch.tanh(x)), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers), image()


def alone(function):
    return Apply(function), (torch.randn(1, 8, 8, 8),)


@seeded
def only_views():
    return alone(lambda x: x.reshape(1, 8, -1).clone().reshape(8, 64))


@seeded
def only_unit_pool():
    return alone(lambda x: F.max_pool2d(x, 1, 1))


@seeded
def only_inverse_permutes():
    return alone(lambda x: x.permute(0, 2, 3, 1).permute(0, 3, 1, 2))


@seeded
def cropped_by_padding():
    crop = Apply(lambda x: F.pad(x, (-1, 1, 0, -2)))
    return nn.Sequential(nn.Conv2d(3, 6, 3), crop, nn.Conv2d(6, 4, 1)).eval(), image(13)


@seeded
def wide_sum():
    wide = nn.Linear(16384, 16)
    wide.weight.data.abs_()
    layers = nn.Linear(8, 16384), nn.Sigmoid(), wide, nn.Linear(16, 4)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 8),)
