"""What counts as computing nothing. A partitioner that takes every node shows it for any graph."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch import nn

from opgap.partitioning import ContextPartitioner, NeedsCompute
from opgap.tasks.graphs.operators import call_nodes
from tests.models.cases import Apply

quantize = torch.ops.quantized_decomposed.quantize_per_tensor
dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor
ZEROS, NEARLY_ONES = torch.zeros(4), torch.tensor([1, 1, 1, 1.000001])


def through(x, scale):
    return dequantize(quantize(x, scale, 0, -128, 127, torch.int8), scale, 0, -128, 127, torch.int8)


FREE = {
    "view": lambda x: x.reshape(1, 2, -1).unsqueeze(0)[0].expand(1, 2, 16),
    "clone": lambda x: x.clone(),
    "cancelled permute": lambda x: x.permute(0, 2, 3, 1).permute(0, 3, 1, 2),
    "cancelled permute, identity": lambda x: x.permute(0, 1, 2, 3),
    "cancelled permute, of a unit axis": lambda x: x.transpose(0, 1),
    "cancelled permute, three": lambda x: x.transpose(1, 2).transpose(2, 3).permute(0, 3, 1, 2),
    "cancelled permute, across a view": lambda x: x.permute(0, 2, 3, 1).reshape(16, 2).t(),
    "one-input cat": lambda x: torch.cat([x], 1),
    "full slice": lambda x: x.split([4], 2)[0],
    "empty pad": lambda x: F.pad(x, (0, 0, 0, 0)),
    "unit pool": lambda x: F.avg_pool2d(F.max_pool2d(x, 1, 1), 1),
    "unit pool, adaptive": lambda x: F.adaptive_avg_pool2d(x, 4),
    "same-size resize": lambda x: F.interpolate(x, size=(4, 4), mode="bilinear"),
    "unit reduction": lambda x: x.mean(0),
    "unit reduction, a maximum": lambda x: x.max(0, keepdim=True)[0],
    "neutral operand": lambda x: (0 + x - 0) * 1 / 1,
    "neutral operand, stored": lambda x: ZEROS + x,
    "constant": lambda x: x * (torch.zeros_like(x) + 0.5).mul(2),
    "view, between equal quantizers": lambda x: through(through(x, 0.1).flatten(), 0.1),
}
BUSY = {
    "a transpose": lambda x: x.transpose(2, 3),
    "a permute that is also returned": lambda x: (y := x.transpose(2, 3), y.transpose(2, 3)),
    "permutes that a reshape keeps apart": lambda x: (
        x.transpose(1, 2).reshape(1, 2, 4, 4).transpose(1, 2)
    ),
    "a cat of two": lambda x: torch.cat([x, x]),
    "part of an axis": lambda x: x[:, :, 1:],
    "a pad that shifts": lambda x: F.pad(x, (1, -1)),
    "a strided 1x1 pool": lambda x: F.max_pool2d(x, 1, 2),
    "a pool that keeps the size": lambda x: F.max_pool2d(x, 3, 1, 1),
    "a 1x1 pool that divides": lambda x: F.avg_pool2d(x, 1, divisor_override=2),
    "a 1x1 pool's indices": lambda x: F.max_pool2d(x, 1, 1, return_indices=True),
    "an adaptive pool to another shape": lambda x: F.adaptive_avg_pool2d(x, (2, 8)),
    "a resize by 1.1": lambda x: F.interpolate(x, scale_factor=1.1, mode="bilinear"),
    "a mean": lambda x: x.mean(1),
    "0 minus": lambda x: torch.sub(ZEROS, x),
    "adding 0 to twice the input": lambda x: torch.add(ZEROS, x, alpha=2),
    "a broadcast": lambda x: x + torch.zeros(3, 1, 1, 1),
    "nearly 1": lambda x: x * NEARLY_ONES,
    "a floor division": lambda x: torch.div(x, 1, rounding_mode="floor"),
    "a cast": lambda x: x.to(torch.int32),
    "a requantization": lambda x: through(through(x, 0.1).flatten(), 0.2),
}


class TakesEverything(Partitioner):
    def partition(self, exported_program):
        for node in call_nodes(exported_program.graph_module):
            node.meta["delegation_tag"] = "all"
        return PartitionResult(exported_program, {"all": DelegationSpec("none", [])})


def settle(module):
    program = torch.export.export(module, (torch.randn(1, 2, 4, 4),))
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    partitioner = ContextPartitioner(TakesEverything(), [NeedsCompute()])
    partitioner.partition(edge.exported_program())
    return partitioner


@pytest.mark.parametrize("name", FREE)
def test_a_partition_of_no_ops_is_withdrawn_and_their_kind_is_named(name):
    partitioner = settle(Apply(FREE[name]))
    assert partitioner.partitions == []
    assert name.partition(",")[0] in next(iter(partitioner.withdrawals.values())).reason


@pytest.mark.parametrize("name", BUSY)
def test_what_only_looks_like_a_no_op_is_delegated(name):
    partitioner = settle(Apply(BUSY[name]))
    assert (len(partitioner.partitions), partitioner.withdrawals) == (1, {})


def test_any_mix_of_no_ops_is_free_and_one_operator_among_them_is_enough():
    steps = [Apply(lambda x, step=step: step(x).reshape(1, 2, 4, 4)) for step in FREE.values()]
    assert settle(nn.Sequential(*steps)).partitions == []
    (partition,) = settle(nn.Sequential(*steps[:9], nn.Tanh(), *steps[9:])).partitions
    assert [node.name for node in partition.compute] == ["aten_tanh_default"]
