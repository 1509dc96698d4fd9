"""dawdling.py HOW [STORE]: with a store, it goes on only once that has a new plan."""

import os
import sys
import time
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.config import LinearConfig, SigmoidConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

HOW, STORES, SCRIPT = sys.argv[1], sys.argv[2:], os.getpid()


def plans():
    return {it for store in STORES for it in Path(store).glob("partition/*")}


KNOWN = plans()


def dawdle(module=None):
    deadline = time.monotonic() + 300
    while STORES and os.getpid() == SCRIPT and plans() <= KNOWN:
        assert time.monotonic() < deadline, "Nothing was partitioned while the script ran."
        time.sleep(0.05)
    return PassResult(module, False)


torch.manual_seed(0)
model, inputs = nn.Sequential(nn.Linear(64, 512), nn.Sigmoid()).eval(), (torch.randn(2, 64),)
program = torch.export.export(model, inputs)
if HOW == "quantized":
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(program.module(), quantizer)
    observed(*inputs)
    program = torch.export.export(convert_pt2e(observed), inputs)
first = XnnpackPartitioner(None if HOW == "quantized" else [LinearConfig])
edge = to_edge_transform_and_lower(program, partitioner=[first])
if HOW == "delegating again":
    edge = edge.transform([dawdle]).to_backend(XnnpackPartitioner([SigmoidConfig]))
edge.to_executorch(ExecutorchBackendConfig(extract_delegate_segments=False))
dawdle()
