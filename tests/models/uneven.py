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
