"""An ordinary export script: resnet18 in int8 for XNNPACK, written to the file that is named."""

import sys
from pathlib import Path

import timm
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.manual_seed(0)
model, example = (
    timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
    (torch.randn(1, 3, 224, 224),),
)
config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
prepared = prepare_pt2e(torch.export.export(model, example).module(), quantizer)
prepared(*example)
program = torch.export.export(convert_pt2e(prepared), example)
edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
Path(sys.argv[1]).write_bytes(edge.to_executorch().buffer)
