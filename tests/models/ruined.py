"""Models whose ruin an output's SQNR would hide, and sound ones like them."""

import torch
from torch import nn

from tests.models.cases import Apply, seeded


class Detector(nn.Module):
    """Boxes in pixels and scores below 1, joined in one of several ways."""

    def __init__(self, join, pixels=600):
        super().__init__()
        self.box, self.score, self.join = nn.Linear(8, 4), nn.Linear(8, 4), join
        self.register_buffer("anchors", torch.rand(1, 24, 4) * pixels)

    def forward(self, x):
        return self.join(self.box(x) + self.anchors, self.score(x).sigmoid())


def _assigned(boxes, scores):
    joined = torch.zeros(1, 24, 8)
    joined[..., :4], joined[..., 4:] = boxes, scores
    return joined


JOINS = {
    "cat": lambda *both: torch.cat(both, -1),
    "stack": lambda *both: torch.stack(both, -1).flatten(1),
    "transposed": lambda *both: torch.cat(both, -1).mT.reshape(8, 24) * 2,
    "nested": lambda boxes, it: torch.cat(
        [torch.cat([boxes, it], -1), torch.cat([boxes] * 2, 2)], 1
    ),
    "assigned": _assigned,
    "reordered": lambda *both: torch.cat(both, -1)[..., [1, 0, 3, 2, 4, 5, 6, 7]].flatten(1),
}


@seeded
def detector():
    return Detector(JOINS["cat"]), (torch.randn(1, 24, 8),)


@seeded
def detector_in_one_range():
    return Detector(JOINS["cat"], pixels=1), (torch.randn(1, 24, 8),)


@seeded
def one_layer_detector():
    """Nothing in the graph tells its scores from its boxes."""
    layer = nn.Linear(8, 5)
    layer.weight.data *= torch.tensor([200.0] * 4 + [0.2])[:, None]
    layer.bias.data = torch.tensor([300.0] * 4 + [0.5])
    return layer, (torch.randn(1, 24, 8),)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.boxes = identity(), identity()

    def forward(self, x, y):
        return {"logits": self.classes(x), "boxes": self.boxes(y)}


def identity(size=3):
    layer = nn.Linear(size, size)
    layer.weight.data, layer.bias.data = torch.eye(size), torch.zeros(size)
    return layer.eval()


def three_classes():
    return identity(), (torch.rand(1, 3),)


def twelve_classes():
    return identity(12), (torch.rand(1, 12),)


def two_heads():
    return TwoHeads().eval(), (torch.rand(1, 3), torch.rand(1, 3))


def labelled(count, classes=3):
    """Scores that an identity gets right, and their labels."""
    labels, random = torch.arange(count) % classes, torch.Generator().manual_seed(0)
    return torch.eye(classes)[labels] + 0.2 * torch.rand(count, classes, generator=random), labels


def mean_box_error(outputs, labels):
    return (outputs[1] - labels[1]).abs().mean()


def logits_agree(outputs, labels):
    return (outputs[0].argmax(1) == labels[0].argmax(1)).float().mean()


@seeded
def small_object():
    """Four of a hundred pixels are foreground."""
    pixels = torch.rand(1, 100, 2) * 0.2
    pixels[0, 4:, 0] += 1
    pixels[0, :4, 1] += 1
    return nn.Sequential(identity(2), Apply(lambda x: x.argmax(-1))), (pixels,)


def _resized():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Upsample(scale_factor=1.7, mode="bilinear"))


@seeded
def resize_behind_zeros():
    return _resized(), (torch.zeros(1, 3, 9, 9),)


@seeded
def sound_behind_zeros():
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)
    layers[0].bias.data *= 0.01
    layers[2].bias.data *= 0.01
    return nn.Sequential(*layers), (torch.zeros(2, 64),)


@seeded
def resize_behind_a_maximum():
    """The resize is wrong, and its result loses to the other branch on this example."""
    hide = Apply(lambda x: torch.maximum(x, x.flip(1) * 1e-9 + torch.arange(x.shape[-1]) + 50))
    return nn.Sequential(*_resized(), hide), (torch.randn(1, 3, 9, 9),)


@seeded
def tied_maxima():
    """Any of several indices is right, and all give the same value."""
    best = Apply(lambda x: x.gather(1, x.round().topk(3).indices).round())
    return nn.Sequential(nn.Linear(4, 40), best), (torch.randn(6, 4),)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@seeded
def counts_in_python():
    return Counter(), (torch.randn(4),)


@seeded
def dead():
    return nn.Sequential(nn.Linear(4, 4), Apply(lambda x: (x - 100).relu())), (torch.randn(2, 4),)


def overflows_as_it_comes():
    layer = identity()
    layer.weight.data *= 1000
    return layer.half(), (torch.tensor([[1.0, 100.0, 200.0]]).half(),)
