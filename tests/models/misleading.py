"""Models that tempt a checker to pass them, or to blame the wrong thing."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.models.cases import Apply, seeded


@seeded
def transposed_example():
    return nn.Sequential(nn.Conv1d(6, 3, 3), nn.ReLU()), (torch.randn(1, 12, 6).mT,)


@seeded
def decoded_picture():
    return nn.Conv2d(3, 2, 3), (torch.randn(8, 8, 3).permute(2, 0, 1)[None],)


def _two_decisions(x):
    level = torch.cond(x.mean() > 0, lambda t: t.amax(0).clone(), lambda t: t.amin(0).clone(), (x,))

    def shifted(t):
        return torch.cond(t.amax() > 1, torch.exp, torch.neg, (t + 1,))

    return level * torch.cond(x.amin() > -1, shifted, torch.sigmoid, (x,))


@seeded
def overwritten_result():
    return Apply(_two_decisions), (torch.rand(3, 5),)


@seeded
def bag_of_words():
    return nn.Sequential(nn.EmbeddingBag(20, 8), nn.Linear(8, 4)), (torch.randint(20, (2, 5)),)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def recurrent():
    return Recurrent().eval(), (torch.randn(1, 5, 4),)


def _positive_ones(x):
    chosen = x[x > 0]
    if len(chosen) > 2:
        return chosen.sum()
    return x.sum()


def masked_by_data():
    return Apply(_positive_ones).eval(), (torch.randn(8),)


def mismatched():
    return Apply(lambda x: x @ torch.ones(5, 2)).eval(), (torch.randn(2, 4),)


@seeded
def volume_pool():
    return Apply(lambda x: F.max_pool3d(x, 2, 2)), (torch.randn(1, 2, 4, 6, 8),)


@seeded
def linear_then_tanh():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh()), (torch.randn(4, 16) * 3,)


class Shift(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.register_buffer("shift", shift)

    def forward(self, x):
        return x + self.shift


class Stream(nn.Module):
    """As in a transformer, each block adds to a stream in which one feature dwarfs the others."""

    def __init__(self):
        super().__init__()
        shifts = [torch.randn(64, 32) * size for size in (0.1, 0.15, 0.25, 0.6)]
        shifts[0][:, 0] = 400
        self.blocks = nn.ModuleList(map(Shift, shifts))

    def forward(self, x):
        seen = [(x := block(x)) for block in self.blocks]
        return torch.stack([it.sin()[:, 1:] for it in seen])


@seeded
def residual_stream():
    return Stream(), (torch.randn(64, 32),)
