"""Small random models, each made from a seed. `graph_17` builds the one of seed 17."""

import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

WIDTH = 8
SETTINGS = PLAIN, SMALL_PART, ZEROS, METRIC = "plain", "small part", "zeros", "beside a metric"
"""Where a fault could hide."""
_REPEATS, _CLASSES = 64, 4
Built = tuple[nn.Module, tuple[torch.Tensor]]


class Pair(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
        return self.function(x, earlier)


_ANYWHERE: Sequence[Callable[[], nn.Module]] = (
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Sigmoid, nn.Tanh),
    partial(nn.Softmax, -1),
    *(partial(Pair, it) for it in (torch.add, torch.sub, torch.mul, torch.maximum)),
)
_ON_PICTURES: Sequence[Callable[[], nn.Module]] = (
    partial(nn.Conv2d, WIDTH, WIDTH, 1),
    partial(nn.Conv2d, WIDTH, WIDTH, 3, padding=1),
    partial(nn.Conv2d, WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
    partial(nn.MaxPool2d, 3, 1, 1),
    partial(nn.AvgPool2d, 3, 1, 1),
)
_ON_SEQUENCES: Sequence[Callable[[], nn.Module]] = (
    partial(nn.Linear, WIDTH, WIDTH),
    partial(nn.Linear, WIDTH, WIDTH, bias=False),
    partial(nn.Conv1d, WIDTH, WIDTH, 3, padding=1),
    partial(nn.LayerNorm, WIDTH),
    partial(Pair, torch.bmm),
)


class Graph(nn.Module):
    """A chain with skip connections. Its layers' names are those of no other graph."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        draw = random.Random(seed)
        self.is_picture, count = draw.random() < 0.5, draw.randint(3, 10)
        own = _ON_PICTURES if self.is_picture else _ON_SEQUENCES
        for at in range(count):
            self.add_module(f"g{seed}_{at}", draw.choice(draw.choice([own, _ANYWHERE]))())
        self.skips = [draw.randrange(max(at, 1)) for at in range(count)]
        self.returned = [count, *[draw.randrange(1, count)] * (draw.random() < 0.25)]

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = [x, x.flip(1)] if isinstance(next(self.children()), Pair) else [x, x]
        for layer, skip in zip(self.children(), self.skips, strict=True):
            earlier = [values[skip and skip + 1]] if isinstance(layer, Pair) else []
            values.append(layer(values[-1], *earlier))
        return tuple(values[at + 1] for at in self.returned)


class InSmallPart(Graph):
    """Its first result is joined to a far longer tensor, which in fp32 is also far larger."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        # Odd seeds go to int8, where so large a neighbour would ruin even a sound graph.
        self.gain = 0.5 if seed % 2 else 1e4

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first, *others = super().forward(x)
        large = (x * self.gain).repeat(1, _REPEATS, *[1] * (x.dim() - 2))
        return torch.cat([large, first], 1), *others


class BesideLogits(Graph):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return x.flatten(1)[:, :_CLASSES] * 2, *super().forward(x)


def setting_of(seed: int) -> str:
    return SETTINGS[seed // 4 % len(SETTINGS)]


def build(seed: int) -> Built:
    """With a random input, whatever its example is."""
    torch.manual_seed(seed)
    kind = {SMALL_PART: InSmallPart, METRIC: BesideLogits}.get(setting_of(seed), Graph)
    graph = kind(seed).eval()
    shape = (1, WIDTH, 6, 6) if graph.is_picture else (2, WIDTH, WIDTH)
    return graph, (torch.randn(shape),)


def with_example(seed: int) -> Built:
    graph, (x,) = build(seed)
    return graph, (torch.zeros_like(x) if setting_of(seed) == ZEROS else x,)


def in_parts(seed: int, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What has to meet the limit in dB."""
    first, *others = outputs
    parts = {SMALL_PART: first.split(WIDTH * _REPEATS, 1), METRIC: ()}.get(
        setting_of(seed), [first]
    )
    return [*parts, *others]


def __getattr__(name: str) -> Callable[[], Built]:
    if not name.startswith("graph_"):
        raise AttributeError(name)
    return partial(with_example, int(name.removeprefix("graph_")))
