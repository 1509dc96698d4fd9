"""Small classifiers that are right about their data, and a metric of a user's own."""

import torch
from torch import nn

from tests.models.cases import Apply

CLASSES = ["ant", "bee", "cat"]


def _centres():
    return torch.randn(3, 32, generator=torch.Generator().manual_seed(1))


def _nearest_centre(*middle):
    """Its wide layers hold nearly all of its weights, and together they do nothing."""
    torch.manual_seed(0)
    widen, narrow, head = nn.Linear(32, 256), nn.Linear(256, 32), nn.Linear(32, 3)
    with torch.no_grad():
        widen.bias.zero_()
        narrow.bias.zero_()
        narrow.weight.copy_(widen.weight.pinverse())
        head.weight.copy_(_centres())
        head.bias.copy_(-_centres().square().sum(1) / 2)
    return nn.Sequential(widen, narrow, *middle, head).eval()


def classifier():
    return _nearest_centre(), (torch.randn(4, 32),)


def with_outlier():
    """A constant of 900 that comes and goes leaves static int8 no steps for the rest."""
    spike = torch.tensor([900.0] + [0.0] * 31)
    there, back = Apply(lambda x: x + spike), Apply(lambda x: x - spike)
    return _nearest_centre(there, back), (torch.randn(1, 32),)


def with_fault():
    """ExecuTorch's remainder of a negative integer is wrong, but moves all classes alike."""
    shift = Apply(lambda x: x + 20 * (x[:, :1].sign().long() - 2).remainder(4))
    return nn.Sequential(_nearest_centre(), shift).eval(), (torch.randn(1, 32),)


def segmenter():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 5, 1)
    return nn.Sequential(*layers, Apply(lambda x: x.argmax(1))).eval(), (torch.randn(1, 3, 32, 32),)


def dead_channel():
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 16, 1)
    with torch.no_grad():
        conv.weight[3] *= 1e-9
        conv.bias[3] = 3.0
    return nn.Sequential(conv, nn.Hardsigmoid()).eval(), (torch.randn(1, 8, 1, 1),)


def data(count):
    random = torch.Generator().manual_seed(2)
    labels = torch.randint(3, (count,), generator=random)
    return _centres()[labels] + 2 * torch.randn(count, 32, generator=random), labels


def error_rate(outputs, labels):
    return (outputs.argmax(1) != labels).float().mean()


def broken_metric(outputs, labels):
    return outputs @ outputs
