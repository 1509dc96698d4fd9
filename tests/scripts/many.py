"""Writes 1.pte, 2.pte and so on, each by another route. Its last lowering raises."""

import itertools
import sys
from pathlib import Path

import torch
from executorch import exir
from executorch.backends.xnnpack.partition.config.gemm_configs import LinearConfig
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower as lower
from executorch.exir.pass_base import ExportPass
from passes import CheapGates, drop_relus
from torch import nn
from torch.export import export
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e import quantize_pt2e

numbers = itertools.count(1)


class Idle(ExportPass):
    pass


class Loudness(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x.relu()).abs() + 1


def ship(edge, **options):
    program = edge.to_executorch(exir.ExecutorchBackendConfig(**options))
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    (folder / f"{next(numbers)}.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(folder)


def net():
    torch.manual_seed(0)
    layers = nn.Linear(32, 32), nn.Sigmoid(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    return nn.Sequential(*layers).eval()


def quantized(scale):
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear.default, config)
    prepared = quantize_pt2e.prepare_pt2e(export(net(), example).module(), quantizer)
    for _ in range(3):
        prepared(torch.randn(2, 32) * scale)
    return export(quantize_pt2e.convert_pt2e(prepared), example)


print("Exporting...")
torch.manual_seed(1)
example = (torch.randn(2, 32) * 3,)

ship(lower(quantized(4), partitioner=[XnnpackPartitioner(per_op_mode=True)]))
ship(lower(export(net(), example), [Idle(), CheapGates()], [XnnpackPartitioner()]))
ship(exir.to_edge(export(net(), example)).transform([drop_relus]).to_backend(XnnpackPartitioner()))
ship(lower(quantized(0.05), partitioner=[XnnpackPartitioner()]))

model = net()
quantize_(model[2], Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
first = XnnpackPartitioner(config_precisions=ConfigPrecisionType.DYNAMIC_QUANT, per_op_mode=True)
ship(lower(export(model, example), partitioner=[first, XnnpackPartitioner()]))

ship(exir.to_edge({"run": export(net(), example)}), external_constants=True)

edge = exir.to_edge(export(net(), example))
drop_relus(edge.exported_program().graph_module)
ship(edge)

partitioner = XnnpackPartitioner(configs=[LinearConfig])
ship(lower(export(net(), example), partitioner=[partitioner]), passes=[CheapGates()])

ship(lower(export(Loudness(), example), partitioner=[XnnpackPartitioner()]))
