"""Casts a model, or swaps its layers, before each export."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn


class Coarse(nn.Module):
    def __init__(self, layer, top):
        super().__init__()
        self.register_buffer("scale", layer.weight.detach().abs().max() / top)
        self.register_buffer("steps", (layer.weight / self.scale).round().to(torch.int8))

    def forward(self, x):
        return nn.functional.linear(x, self.steps.float() * self.scale)


def net(gain=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.ReLU(), nn.Linear(16, 4, bias=False))
    model[0].weight.data *= gain
    return model.eval()


def ship(model, x):
    program = torch.export.export(model, (x,))
    to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


torch.manual_seed(1)
example = torch.randn(4, 16) * 10
ship(net(2e4).half(), example.half())
ship(net().to(torch.float16), example.half())

for top in (1, 127):
    model = net()
    model[0] = Coarse(model[0], top)
    ship(model, example)

# A checkpoint that came quantized. The float layer never had its weights.
model = net()
model[0] = Coarse(nn.Linear(16, 16), 127)
ship(model, example)

model = net()
layer, model[0] = model[0], nn.Identity()
model[0] = nn.Sequential(Coarse(layer, 1))
ship(model, example)


class CastsItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = net(2e4).half()

    def forward(self, x):
        return self.body(x.half()).float()


ship(CastsItsInput(), example)
