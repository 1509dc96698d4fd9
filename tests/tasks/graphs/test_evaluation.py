"""Evaluating a program node by node, through its loops."""

import pytest
import torch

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
