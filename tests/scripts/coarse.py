"""Quantizes with torchao's quantize_, or by the lines in the file that it is given."""

import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, quantize_

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64), nn.Linear(64, 8)).eval()
with torch.no_grad():
    model[2].weight[:, 0] *= 12
if sys.argv[1:]:
    exec(Path(sys.argv[1]).read_text())
else:
    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerAxis(0)))
program = torch.export.export(model, (torch.randn(16, 64),))
to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
