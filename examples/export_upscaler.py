"""An ordinary export script. It knows nothing of opgap."""

from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Conv2d(3, 8, 3, padding=1)
        self.resize = nn.Upsample(scale_factor=1.7, mode="bilinear")
        self.colours = nn.Conv2d(8, 3, 1)

    def forward(self, picture: torch.Tensor) -> torch.Tensor:
        return self.colours(self.resize(self.features(picture).relu()))


torch.manual_seed(0)
program = torch.export.export(Upscaler().eval(), (torch.randn(1, 3, 9, 9),))
edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
Path("upscaler.pte").write_bytes(edge.to_executorch().buffer)
