"""Quantization-aware training, from a model in training mode."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Conv2d(4, 2, 1)
)
example = (torch.randn(4, 2, 6, 6),)
config = xnnpack.get_symmetric_quantization_config(is_qat=True)
quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
prepared = prepare_qat_pt2e(torch.export.export(model, example).module(), quantizer)
optimizer = torch.optim.SGD(prepared.parameters(), lr=0.01)
for _ in range(40):
    optimizer.zero_grad()
    (prepared(*example) - 1).square().mean().backward()
    optimizer.step()
program = torch.export.export(move_exported_model_to_eval(convert_pt2e(prepared)), example)
to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
