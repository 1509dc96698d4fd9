"""Its partitioner ends the process when it meets a tanh."""

import os

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn


class Fragile(XnnpackPartitioner):
    def partition(self, program):
        if any("tanh" in str(node.target) for node in program.graph.nodes):
            os.abort()
        return super().partition(program)


model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).eval()
program = torch.export.export(model, (torch.randn(1, 4),))
to_edge_transform_and_lower(program, partitioner=[Fragile()]).to_executorch()
