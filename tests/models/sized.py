"""Small models with dynamic sizes, and with scalars that cross a border."""

from dataclasses import dataclass

import torch
from torch import nn

from tests.models.cases import Apply, seeded


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.mix = nn.Linear(8, 8)
        self.squash = nn.Tanh()
        self.head = nn.Linear(8, 4)

    def forward(self, ids, mask):
        mixed = self.squash(self.mix(self.embed(ids))) * mask.unsqueeze(-1)
        return self.head(mixed).reshape(ids.shape[1] * 4)


@seeded
def sequence():
    return Sequence(), (torch.randint(0, 20, (1, 6)), torch.ones(1, 6))


@seeded
def picture():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 1)
    return nn.Sequential(*layers), (torch.randn(1, 3, 8, 8),)


@seeded
def pairs():
    return nn.Sequential(Apply(lambda x: x.reshape(-1, 2)), nn.Linear(2, 3)), (torch.randn(6),)


@dataclass
class Batch:
    rows: torch.Tensor
    lengths: torch.Tensor


class Gathering(nn.Module):
    """Its lengths index the axis that varies, so a sample cannot simply be cut."""

    def forward(self, batch, *, gain):
        return batch.rows[batch.lengths - 1] * gain


def gathering():
    return Gathering().eval(), (Batch(torch.randn(6, 2), torch.tensor([6])),), {"gain": 2.0}


class ScalarsIn(nn.Module):
    """Takes an int and a bool as scalar tensors."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, shift, flag):
        y = self.linear(x)
        return torch.where(flag, y + shift, y * 2)


@seeded
def scalars_in():
    return ScalarsIn(), (torch.randn(2, 4), torch.tensor(3), torch.tensor(True))


class Prefix(nn.Module):
    """Takes the length of its result as a Python int."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, count):
        return self.linear(x)[:count].tanh()


@seeded
def prefix():
    return Prefix(), (torch.randn(8, 4), 3)


class Window(Prefix):
    """Reads a position from a tensor, as a language model with a cache does."""

    def forward(self, x, position):
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start <= 5)
        return self.linear(x).narrow(0, start, 3).tanh()


@seeded
def window():
    return Window(), (torch.randn(8, 4), torch.tensor([2]))


class Counting(Prefix):
    """Returns a size in every form, between constants."""

    def forward(self, x):
        y, twice = self.linear(x), x.shape[0] * 2
        as_tensor = torch.scalar_tensor(twice + 1, dtype=torch.int64)
        return 7, y.reshape(twice, 2), twice, None, as_tensor, twice > 8


@seeded
def counting():
    return Counting(), (torch.randn(3, 4),)


class Relay(nn.Module):
    """No delegate takes the cumulative sum, so the size has to cross from one to the next."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(2, 2)

    def forward(self, x):
        twice = x.shape[0] * 2
        y = self.first(x).reshape(twice, 2).tanh().cumsum(0)
        return self.second(y).reshape(1, twice, 2, 1).sigmoid()


@seeded
def relay():
    return Relay(), (torch.randn(3, 4),)


class Accumulating(Prefix):
    """Its program returns the new buffer before its own outputs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        y = self.linear(x)
        self.total.add_(y)
        return y.tanh(), self.total * 2


@seeded
def accumulating():
    return Accumulating(), (torch.randn(2, 4),)


SHAPES = {
    "sequence": {
        "dims": {"length": [2, 24]},
        "shapes": {"ids": [1, "length"], "mask": [1, "length"]},
    },
    "prefix": {"dims": {"n": [1, 7]}, "shapes": {"count": "n"}},
    "counting": {"dims": {"n": [1, 7]}, "shapes": {"x": ["n", 4]}},
    "relay": {"dims": {"n": [2, 7]}, "shapes": {"x": ["n", 4]}},
}


def entry(function, **fields):
    """One of these models, as a sweep file lists it."""
    return {"source": f"{__name__}:{function}", **SHAPES.get(function, {}), **fields}


def scalar_models(folder):
    """Every form in which a scalar crosses a border."""
    x = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))
    torch.save([{"x": x, "shift": 5, "flag": True}], folder / "by_name.pt")
    torch.save((x, -2, False), folder / "in_order.pt")
    given = [str(folder / name) for name in ("by_name.pt", "in_order.pt")]
    others = "prefix", "window", "counting", "accumulating"
    return [entry("scalars_in", inputs=given), *map(entry, others)]
