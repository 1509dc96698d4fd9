"""Two methods that share state: rightly, with a pass that spoils one, and without sharing it."""

import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.passes import MemoryPlanningPass
from passes import CheapGates
from torch import nn


class Writer(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.register_buffer("total", total)

    def forward(self, x):
        self.total.add_(self.stem(x))
        return self.total * 2


class Reader(Writer):
    def forward(self, x):
        return self.stem(x + self.total).sigmoid()


torch.manual_seed(0)
shared, example = torch.zeros(1, 8), (torch.randn(1, 8),)
modules = {"write": Writer(shared).eval(), "read": Reader(shared).eval()}

for passes, shares in (([], True), ([CheapGates()], True), ([], False)):
    with torch.no_grad():
        edge = exir.to_edge_transform_and_lower(
            {name: torch.export.export(module, example) for name, module in modules.items()},
            transform_passes={"read": passes},
            partitioner={"write": [], "read": [XnnpackPartitioner()]},
        )
    planning = MemoryPlanningPass(share_mutable_buffers=shares)
    edge.to_executorch(exir.ExecutorchBackendConfig(memory_planning_pass=planning))
