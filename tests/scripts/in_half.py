"""Lowers a model in fp16."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Sigmoid(), torch.nn.Linear(8192, 4)).eval()
model[1].weight.data.abs_()
program = torch.export.export(model.half(), (torch.randn(2, 8192).half(),))
to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
