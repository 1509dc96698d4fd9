"""Models that x86 gets right in fp16, and a core with fp16 arithmetic may not."""

import torch
from torch import nn

from tests.models.cases import Apply, seeded


def of_one_sign(layer):
    layer.weight.data.abs_()
    return layer.eval()


@seeded
def deep_convolution():
    layers = nn.Conv2d(3, 1024, 1), nn.Sigmoid(), of_one_sign(nn.Conv2d(1024, 16, 3))
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 8, 8),)


@seeded
def wide_softmax():
    """Each probability is below the least normal number of fp16."""
    return nn.Sequential(nn.Linear(8, 20000), nn.Softmax(-1)).eval(), (torch.randn(2, 8) / 4,)


@seeded
def wide_but_cancelling():
    return nn.Linear(4096, 300).eval(), (torch.randn(3, 4096),)


class Gated(nn.Module):
    """Only a large input makes its terms of one size, and their sum long."""

    def __init__(self):
        super().__init__()
        self.wide = of_one_sign(nn.Linear(8192, 300))

    def forward(self, x):
        return self.wide(x.relu())


@seeded
def gated():
    return Gated().eval(), (torch.randn(2, 8192) - 2,)


@seeded
def tiny_factor():
    return nn.Sequential(nn.Linear(16, 16), Apply(lambda x: x * 3e-5)), (torch.randn(2, 16) * 200,)


@seeded
def tiny_once_folded():
    layers = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
    layers[1].weight.data.fill_(1e-4)
    return layers, (torch.randn(1, 8, 4, 4) * 300,)


@seeded
def tiny_epsilon():
    rows = torch.randn(4, 32) * torch.tensor([[1], [1], [1], [0]])
    return Apply(lambda x: x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt()), (rows,)


@seeded
def classes():
    return nn.Sequential(nn.Linear(2048, 10), Apply(lambda x: x.argmax(-1))), (
        torch.randn(1, 2048),
    )


TINY = [f"{__name__}:tiny_{it}" for it in ("factor", "once_folded", "epsilon")]


def layers():
    """By name, each with its inputs."""
    torch.manual_seed(0)
    rand = torch.rand
    return {
        "row": (of_one_sign(nn.Linear(16384, 16)), rand(1, 16384)),
        "rows": (of_one_sign(nn.Linear(4096, 64)), rand(7, 4096)),
        "cancelling": (nn.Linear(1536, 64), rand(30, 1536)),
        "grouped": (of_one_sign(nn.Conv2d(512, 16, 3, 2, 2, 2, 2)), rand(2, 512, 9, 9)),
        "pixel": (of_one_sign(nn.Conv2d(1024, 8, 3)), rand(1, 1024, 3, 3)),
        "depthwise": (of_one_sign(nn.Conv2d(4, 4, 65, groups=4)), rand(1, 4, 68, 68)),
        "transposed": (of_one_sign(nn.ConvTranspose2d(4096, 8, 2, 2)), rand(1, 4096, 4, 4)),
        "tiny": (Apply(lambda x: x * x), rand(4, 64) / 100),
    }
