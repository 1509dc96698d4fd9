"""Evaluating a program node by node, through its loops."""

import pytest
import torch
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

from opgap.tasks.graphs import streaming
from opgap.tasks.graphs.evaluation import Evaluation
from opgap.tasks.graphs.operators import base_name
from opgap.tasks.graphs.program import Program
from tests.helpers import eager_model
from tests.models import stateful


def opened(build):
    module, inputs = eager_model(build)
    return (
        Program(torch.export.export(module, inputs).run_decompositions({})),
        inputs,
        module(*inputs),
    )


@pytest.mark.parametrize("build", [stateful.map_in_scan, stateful.while_counting])
def test_step_by_step_a_loop_gives_what_pytorch_does(build):
    program, inputs, expected = opened(build)
    assert torch.equal(Evaluation(program, inputs).outputs()[0], expected)


def test_a_node_in_two_loops_has_a_value_for_each_step_of_both():
    program, (x,), _ = opened(stateful.map_in_scan)
    values = {base_name(node): value for node, value in Evaluation(program, (x,)).walk()}
    assert torch.equal(values["remainder"], (x * 2 * 10).long().reshape(6, 2, 4) % 7)


def test_a_change_at_one_step_is_carried_to_the_later_ones():
    program, inputs, expected = opened(stateful.scan_filter)

    def adjust(node, value, steps):
        return (
            value + 1
            if node.op == "call_function" and (base_name(node), steps) == ("tanh", (3,))
            else value
        )

    (changed,) = Evaluation(program, inputs, adjust=adjust).outputs()
    assert (changed - expected)[:, 0].tolist() == pytest.approx([0, 0, 0, 1, 0.5, 0.25], abs=1e-6)


def layers(in_four_bits):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 50, False), nn.Linear(50, 8))
    if in_four_bits:
        bits = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
        quantize_(module[:3], bits)
    inputs = (torch.randn(1, 3, 64),)
    return torch.export.export(module, inputs).run_decompositions({}), inputs, module(*inputs)


def test_weights_that_are_too_many_to_keep_are_dequantized_in_pieces(monkeypatch):
    exported, inputs, expected = layers(True)
    assert not Program(exported).streamed
    monkeypatch.setattr(streaming, "KEPT_WEIGHT_BYTES", 1000)
    monkeypatch.setattr(streaming, "_VALUES_AT_ONCE", 7 * 96)
    program = Program(exported)
    torch.testing.assert_close(Evaluation(program, inputs).outputs()[0], expected)
    assert len(program.streamed) == 2
    assert not program.dequantized


@pytest.mark.parametrize("in_four_bits", [False, True])
def test_together_each_gets_what_it_would_alone_and_one_that_fails_spoils_no_other(in_four_bits):
    exported, inputs, _ = layers(in_four_bits)
    program = Program(exported)
    values, (first, second, last) = dict(Evaluation(program, inputs).walk()), program.linears

    def changed(place, change, known=()):
        return Evaluation(
            program,
            inputs,
            lambda node: values[node] * 2 if node in known else None,
            lambda node, value, steps: change(value) if node is place else value,
        )

    def trials():
        return [
            changed(first, torch.neg),
            changed(second, torch.abs, known=[first]),
            changed(last, torch.exp, known=[first, second]),
            changed(second, lambda it: it[..., 1:]),
        ]

    together = trials()
    Evaluation.advance_together(together)
    for ours, alone in zip(together[:3], trials(), strict=False):
        torch.testing.assert_close(ours.outputs(), alone.outputs())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        together[3].outputs()


@pytest.mark.parametrize("bias", [torch.arange(12.0)[::2], torch.tensor(3.0), torch.arange(6.0)])
def test_together_a_layer_takes_any_bias_and_each_result_has_its_own_memory(bias):
    class Strided(nn.Linear):
        def forward(self, x):
            return super().forward(x).as_strided((3, 6), (6, 1), 6)

    module, inputs = Strided(8, 6), torch.randn(3, 4, 8)
    module.bias = nn.Parameter(bias)
    program = Program(torch.export.export(module, (inputs[0].clone(),)).run_decompositions({}))
    together = [Evaluation(program, [it]) for it in inputs]
    Evaluation.advance_together(together)
    assert program.linears
    torch.testing.assert_close([it.outputs()[0] for it in together], [*map(module, inputs)])
