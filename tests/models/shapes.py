"""Healthy models with unusual signatures, state or control flow."""

from dataclasses import dataclass

import torch
from torch import nn

from tests.models.cases import Apply


def tiny():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), (torch.randn(1, 4),)


def heavy():
    """Its weights, 4 MB, are nearly all that is stored of it."""
    layers = (it for _ in range(4) for it in (nn.Linear(512, 512), nn.Tanh()))
    return nn.Sequential(*layers).eval(), (torch.randn(1, 512),)


@dataclass
class Detections:
    boxes: torch.Tensor
    extras: dict


class Arguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, pair, repeats, gain, flag, mode, nothing, *, options):
        x = self.linear(pair[0] + pair[1]) * gain + options["bias"]
        x = x.repeat(repeats, 1) if flag and mode == "tile" else x
        values, indices = x.topk(2)
        return Detections(values, {"indices": indices, "unused": None, "count": 3, "same": values})


def arguments():
    args = [torch.randn(2, 4), torch.randn(2, 4)], 2, 1.5, True, "tile", None
    return Arguments().eval(), args, {"options": {"bias": torch.randn(4)}}


class Keywords(nn.Module):
    def forward(self, first, second):
        return {"difference": first - second.sigmoid(), "first": first}


def keywords():
    return Keywords().eval(), {"second": torch.randn(3), "first": torch.randn(3)}


class Accumulator(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.full((1, 4), start))

    def forward(self, x):
        self.total.add_(self.linear(x))
        x.mul_(2)
        return self.total.sigmoid() + x


def accumulator():
    return Accumulator(0.0).eval(), (torch.randn(1, 4),)


def accumulator_from_five():
    return Accumulator(5.0).eval(), (torch.randn(1, 4),)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        return torch.cond(x.sum() > 0, lambda a: a.sin() * 2, lambda a: a.cos() - 1, (y,)) + 1


def branching():
    return Branching().eval(), (torch.ones(1, 4),)


class WrongInBranch(nn.Module):
    def forward(self, ids):
        return torch.cond(ids.sum() > 0, lambda a: ((a - 5) % 7) * 2, lambda a: a + 1, (ids,))


def wrong_in_branch():
    return WrongInBranch().eval(), (torch.arange(12),)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4)

    def forward(self, x):
        with torch.no_grad():
            angle = x.float().sin()
            angle = (angle + 1).to(x.dtype)
        y = self.linear(x) * angle
        y[:, 0] = 3
        return self.norm(y)


def rotary():
    return Rotary().eval(), (torch.randn(2, 4),)


def channels_last():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sigmoid())
    return model.eval(), (torch.randn(1, 3, 6, 5).to(memory_format=torch.channels_last),)


def in_training():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), (torch.randn(1, 4),)


def frozen_by_export():
    wrong = Apply(lambda x: x * (2.0 if torch.compiler.is_exporting() else 3.0))
    return nn.Sequential(nn.Linear(4, 4), wrong, nn.Tanh()).eval(), (torch.randn(1, 4),)


def overflowing():
    layers = nn.Linear(4, 4), Apply(lambda x: x * 3000), Apply(lambda x: x * x), Apply(torch.log1p)
    return nn.Sequential(*layers).eval(), (torch.randn(2, 4),)


def outlier():
    def add_outlier(x):
        return x + torch.tensor([900.0] + [0.0] * 15)

    def drop_outlier(x):
        return x[:, 1:].tanh()

    layers = nn.Linear(16, 16), Apply(add_outlier), Apply(drop_outlier), nn.Linear(15, 8)
    return nn.Sequential(*layers).eval(), (torch.randn(8, 16),)


def failing_to_load():
    raise FileNotFoundError("weights.ckpt is not there")


class Smoothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.previous, self.history = None, []

    def forward(self, x):
        result = x.tanh() if self.previous is None else (x.tanh() + self.previous) / 2
        self.previous = result
        self.history.append(1)
        return result * len(self.history)


def smoothing():
    return Smoothing().eval(), (torch.randn(4),)


def always_dropping():
    drop = Apply(lambda x: nn.functional.dropout(x, 0.5))
    return nn.Sequential(nn.Linear(16, 16), drop).eval(), (torch.randn(4, 16),)


def strided():
    reinterpret = Apply(lambda x: x.t().as_strided((4, 4), (8, 1)))
    return nn.Sequential(nn.Linear(8, 8), reinterpret, nn.Tanh()).eval(), (torch.randn(4, 8),)


def two_norms():
    norms = [nn.BatchNorm2d(4) for _ in range(2)]
    for norm in norms:
        norm.running_mean.normal_()
    return nn.Sequential(nn.Conv2d(4, 4, 1), *norms).eval(), (torch.randn(1, 4, 4, 4),)


def idle_between_convs():
    idle = (
        Apply(lambda x: x.reshape(1, 8, -1).clone().reshape(1, 8, 8, 8)),
        nn.MaxPool2d(1, 1),
        Apply(lambda x: x.permute(0, 2, 3, 1).permute(0, 3, 1, 2)),
    )
    layers = [layer for step in idle for layer in (step, nn.Conv2d(8, 8, 1))]
    return nn.Sequential(nn.Conv2d(8, 8, 1), *layers).eval(), (torch.randn(1, 8, 8, 8),)


def rewritten_by_nxp():
    layers = (
        nn.Conv2d(16, 16, 3, padding=1, groups=2),
        Apply(torch.erf),
        nn.Flatten(2),
        nn.Conv1d(16, 8, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(224, 8),
    )
    return nn.Sequential(*layers).eval(), (torch.randn(1, 16, 6, 5),)


class Heads(nn.Module):
    """The copy after the transpose leaves the delegate, as in Whisper's attention."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def forward(self, x):
        return self.query(x).view(3, 2, 4).transpose(0, 1).contiguous().erf() + 1


def heads():
    return Heads().eval(), (torch.randn(3, 8),)


class Ranking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.gate = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.SiLU(),
        )
        self.second, self.third = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.table = nn.Parameter(torch.randn(8, 4))

    def forward(self, x):
        features = self.third(self.second(self.gate(self.norm(self.first(x)))))
        scores, places = features.mean((2, 3)).topk(2)
        return scores, self.table[places]


def ranking():
    """With as many channels as rows and columns, a shape does not give a layout away."""
    return Ranking().eval(), (torch.randn(1, 3, 8, 8),)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        query = self.project(x)
        return nn.functional.scaled_dot_product_attention(query, x, x) + x


def attending():
    return Attending().eval(), (torch.randn(1, 2, 8, 16),)


def overflowing_unseen():
    """The square passes 65,504, and the outputs are small and finite either way."""
    steps = Apply(lambda x: x * x), Apply(lambda x: x / 1e4), Apply(lambda x: x.clamp(max=50))
    return nn.Sequential(*steps).eval(), (torch.linspace(100, 600, 32).reshape(2, 16),)


def two_branches():
    def choose(x):
        return torch.cond(x.sum() > 0.5, lambda a: a.sin(), lambda a: a.cos(), (x,))

    return Apply(choose).eval(), (torch.randn(1, 4),)
