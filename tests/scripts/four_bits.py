"""Quantizes its layers to 4 bits with torchao."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torchao import quantization as ao

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(4)))
inputs = (torch.randn(16, 256),)
ao.quantize_(model.eval(), ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
program = torch.export.export(model, inputs)
to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
