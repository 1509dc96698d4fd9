"""export_picture_model.py small|large: an ordinary export, with a resize that XNNPACK gets wrong.

It needs only torch and ExecuTorch, so it runs in any environment.
"""

import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn


class PictureModel(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.resize = nn.Upsample(scale_factor=1.7, mode="bilinear")
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        layers = (
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth)
        )
        self.layers = nn.Sequential(*layers)

    def forward(self, picture: torch.Tensor) -> object:
        return self.layers(self.patches(self.resize(picture)).flatten(2).transpose(1, 2))


def small() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return PictureModel(8, 0).eval(), (torch.randn(1, 3, 21, 21),)


def large() -> tuple[nn.Module, tuple[torch.Tensor]]:
    """21 million weights."""
    torch.manual_seed(0)
    return PictureModel(384, 12).eval(), (torch.randn(1, 3, 99, 99),)


if __name__ == "__main__":
    program = torch.export.export(*{"small": small, "large": large}[sys.argv[1]]())
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    Path("model.pte").write_bytes(edge.to_executorch().buffer)
