"""The context layer as a user's own partitioner, around the real XNNPACK and Neutron ones."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge
from torch import nn

from opgap import ConfigError
from opgap.partitioning import (
    ContextPartitioner,
    KeepOnCpu,
    MinOperations,
    MinOperationsPerByte,
    MinOperators,
    NeedsCompute,
    mark_handles,
)
from tests.tasks.engine.partitioning.lowering import chain, conv, lower


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_matches(lowered, tolerance=1e-5):
    torch.testing.assert_close(lowered.outputs, lowered.expected, atol=tolerance, rtol=0)


def test_withdrawing_one_node_strands_another_which_goes_in_the_next_round():
    model = chain(conv(), nn.ReLU(), nn.AvgPool2d(2), lambda x: F.max_pool2d(x, 1, 1))
    lowered = lower(model, "nxp-int8", [KeepOnCpu(ops="avg_pool2d")])
    assert lowered.delegated == [["convolution", "relu"]]
    first, second = (
        lowered.withdrawn[f"aten_{name}_default"]
        for name in ("avg_pool2d", "max_pool2d_with_indices")
    )
    assert (first.rule, first.round) == ("keep_on_cpu", 1)
    assert (second.rule, second.round) == ("needs_compute", 2)
    assert_matches(lowered, 0.02)


def test_a_partition_is_cut_where_it_would_otherwise_depend_on_itself():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = conv(), conv()

        def forward(self, x):
            x = self.first(x)
            return self.second(x.sigmoid()) + x

    lowered = lower(chain(Residual()), "xnnpack-fp32", [KeepOnCpu(ops="sigmoid")])
    assert sorted(lowered.delegated) == [["convolution"], ["convolution", "add"]]
    assert_matches(lowered)


@pytest.mark.parametrize("target", ["xnnpack-int8", "nxp-int8"])
def test_a_quantized_operator_leaves_with_its_cluster(target):
    model = chain(conv(), conv(), nn.ReLU(), conv())
    lowered = lower(model, target, [KeepOnCpu(modules="1")])
    assert [names.count("convolution") for names in lowered.delegated] == [1, 1]
    kept = next(node for node in lowered.partitioner.withdrawals if "convolution" in node.name)
    assert {node.name for node in (*kept.args[:2], *kept.users)} <= lowered.withdrawn.keys()
    assert_matches(lowered, 0.02)


def test_an_operator_without_a_cpu_kernel_is_decomposed_when_it_is_withdrawn():
    model = chain(conv(), nn.Hardswish(), nn.PReLU(), nn.Flatten(), nn.Linear(128, 4))
    lowered = lower(model, "xnnpack-fp32", [KeepOnCpu(ops=["hardswish", "aten::prelu", "linear"])])
    assert {name for names in lowered.delegated for name in names} <= {"convolution", "view"}
    assert_matches(lowered)


@pytest.mark.parametrize(
    ("rule", "survivors"),
    [
        (MinOperators(2), [["convolution", "relu"]]),
        # The convolution does 128 x 72 operations, and each partition has 1,024 border bytes.
        (MinOperations(128 * 73), [["convolution", "relu"]]),
        (MinOperations(128 * 73 + 1), []),
        (MinOperationsPerByte(128 / 1024), [["convolution", "relu"], ["sigmoid"]]),
        (MinOperationsPerByte(0.2), [["convolution", "relu"]]),
    ],
)
def test_a_partition_that_is_not_worth_its_border_is_withdrawn(rule, survivors):
    lowered = lower(chain(conv(), nn.ReLU(), torch.erf, nn.Sigmoid()), "xnnpack-fp32", [rule])
    assert sorted(lowered.delegated) == survivors


def test_handles_mean_the_same_after_quantization_once_they_are_marked():
    model = chain(conv(), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), conv())
    with pytest.raises(ConfigError, match="mark_handles"):
        lower(model, "xnnpack-fp32", [KeepOnCpu(handles=[4])])
    lowered = lower(model, "xnnpack-int8", [KeepOnCpu(handles=[4])], prepare=mark_handles)
    assert sorted(lowered.delegated) == [["convolution"], ["convolution", "relu"]]


def test_a_scalar_that_lowering_turns_into_a_weight_is_still_seen_to_be_neutral():
    model = chain(lambda x: x * 1.0 + 0.0, torch.erf, lambda x: x * 2.0)
    lowered = lower(model, "xnnpack-fp32", [NeedsCompute()])
    assert (lowered.delegated, len(lowered.withdrawn)) == ([["mul"]], 2)


def test_modules_and_operators_are_found_under_to_backend_too():
    program = torch.export.export(*chain(conv(), conv(), nn.Sigmoid(), nn.Linear(4, 4)))
    partitioner = ContextPartitioner(XnnpackPartitioner(), [KeepOnCpu(modules="1", ops="linear")])
    to_edge(program).to_backend(partitioner)
    kept = sorted(node.name for part in partitioner.partitions for node in part.compute)
    assert kept == ["aten_convolution_default", "aten_sigmoid_default"]


def test_a_rule_that_answers_true_or_false_is_told_what_to_return():
    with pytest.raises(TypeError, match="Return None to accept"):
        lower(chain(conv()), "xnnpack-fp32", [lambda node, partition: False])
