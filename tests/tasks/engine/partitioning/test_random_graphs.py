"""On any graph and under any rules, partitioning ends, keeps the rules, and keeps the outputs."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opgap.partitioning import (
    KeepOnCpu,
    MinOperations,
    MinOperationsPerByte,
    MinOperators,
    NeedsCompute,
)
from opgap.tasks.graphs.gaps import measure
from tests.models.cases import Apply
from tests.tasks.engine.partitioning.lowering import conv, lower

SHAPE = (1, 8, 8, 8)


class Add(nn.Module):
    def forward(self, x, y):
        return x + y


class Mix(nn.Module):
    def forward(self, x, y):
        return torch.cat([x[:, :4], y[:, 4:]], 1)


# Without what fails under the stock partitioners too: a pad in XNNPACK's int8, and on NXP a max
# pool with two readers or a transpose that ends a partition.
LAYERS = [
    conv,
    conv,
    lambda: nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU()),
    lambda: nn.Linear(8, 8),
    lambda: nn.AvgPool2d(3, 1, 1),
    nn.Hardswish,
    Add,
    Add,
    Mix,
    lambda: Apply(torch.erf),
    lambda: Apply(torch.clone),
    lambda: Apply(lambda x: x.reshape(8, 64).reshape(SHAPE)),
    lambda: Apply(lambda x: x.permute(0, 2, 3, 1).permute(0, 3, 1, 2)),
    lambda: Apply(lambda x: F.avg_pool2d(x, 1, 1)),
    lambda: Apply(lambda x: F.adaptive_avg_pool2d(x, 8)),
    lambda: Apply(lambda x: x.mean(0, keepdim=True)),
]


class RandomGraph(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.layers = nn.ModuleList(draw.choice(LAYERS)() for _ in range(draw.randint(4, 8)))
        self.reads = [
            [draw.randint(max(0, index - 1), index), draw.randint(0, index)][
                : 1 + isinstance(layer, Add | Mix)
            ]
            for index, layer in enumerate(self.layers)
        ]

    def forward(self, x):
        values = [x]
        for layer, reads in zip(self.layers, self.reads, strict=True):
            values.append(layer(*(values[index] for index in reads)))
        read = {index for reads in self.reads for index in reads}
        return [value for index, value in enumerate(values) if index not in read]


def random_rules(draw, graph):
    modules = [f"layers.{index}" for index in draw.sample(range(len(graph.layers)), 2)]
    others = NeedsCompute(), MinOperators(2), MinOperations(2000), MinOperationsPerByte(1)
    return [
        KeepOnCpu(modules=modules[: draw.randint(1, 2)]),
        *draw.sample(others, draw.randint(0, 2)),
    ]


def check(target, seed):
    torch.manual_seed(seed)
    draw = random.Random(f"{target} {seed}")
    graph = RandomGraph(draw).eval()
    rules = random_rules(draw, graph)
    lowered = lower((graph, (torch.randn(SHAPE),)), target, rules)
    if target.startswith("nxp"):
        rules.append(NeedsCompute())
    for partition in lowered.partitioner.partitions:
        assert lowered.partitioner.withdrawals.keys().isdisjoint(partition.nodes)
        for node in partition.operators:
            assert [rule(node, partition) for rule in rules] == [None] * len(rules)
    # Against the quantized graph, from which integer kernels differ by a rounding here and there.
    limit_db = 100 if target.endswith("fp32") else 25
    for expected, actual in zip(lowered.expected, lowered.outputs, strict=True):
        assert measure(expected, actual).sqnr_db > limit_db
    return lowered


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-int8", "nxp-int8"])
def test_rules_hold_and_outputs_match(target):
    results = [check(target, seed) for seed in range(4)]
    assert any(lowered.withdrawn and lowered.delegated for lowered in results)
