"""An export script for Ethos-U, as Arm's guide has it. It writes the file that it is given."""

import sys
from pathlib import Path

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import extract_io_quant_params
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Sigmoid()).eval()
inputs, spec = (torch.randn(1, 3, 8, 8),), EthosUCompileSpec("ethos-u65-256")
quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
prepared = prepare_pt2e(torch.export.export(model, inputs).module(check_guards=False), quantizer)
prepared(*inputs)
edge = to_edge_transform_and_lower(
    torch.export.export(convert_pt2e(prepared), inputs),
    partitioner=[EthosUPartitioner(spec)],
    constant_methods={"get_version": 3},
    compile_config=EdgeCompileConfig(_check_ir_validity=False),
)
if "--integers" in sys.argv:
    extract_io_quant_params(edge)
else:
    edge = edge.transform([ReplaceQuantNodesPass()])
Path(sys.argv[1]).write_bytes(edge.to_executorch().buffer)
