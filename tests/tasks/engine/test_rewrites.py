"""A rewritten operator computes what it did before."""

import pytest
import torch
import torch.nn.functional as F

from opgap.configs.errors import OpgapError
from opgap.cures import Operators, keep_in_float32, rewrite
from tests.models import shapes
from tests.models.cases import Apply

WHOLE = torch.arange(-18, 18).reshape(1, 1, 6, 6)
REAL = WHOLE * 0.75


def rewritten(function, x, way):
    module = torch.export.export(Apply(function), (x,)).module()
    rewrite(module, Operators(ops="*"), way)
    return torch.export.export(module, (x,))


@pytest.mark.parametrize("x", [WHOLE, REAL])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x % -7, "remainder"),
        (lambda x: torch.fmod(x, 4), "fmod"),
        (lambda x: x // 5, "floor_divide"),
        (lambda x: torch.div(x, -4, rounding_mode="trunc"), "Tensor_mode"),
    ],
)
def test_an_identity_gives_the_same_values_without_the_operator(function, name, x):
    program = rewritten(function, x, "identity")
    torch.testing.assert_close(program.module()(x), function(x), rtol=0, atol=0)
    assert not any(name in str(node.target) for node in program.graph.nodes)


@pytest.mark.parametrize(
    ("function", "way"),
    [
        (lambda x: F.max_pool2d(x, 2), "identity"),
        (F.hardswish, "decomposed"),
        (torch.tanh, "contiguous"),
        (torch.tanh, "float64"),
    ],
)
def test_the_other_ways_change_the_graph_and_not_the_values(function, way):
    program = rewritten(function, REAL, way)
    torch.testing.assert_close(program.module()(REAL), function(REAL))
    assert (
        program.graph_module.code != torch.export.export(Apply(function), (REAL,)).graph_module.code
    )


def test_a_way_that_does_not_apply_is_refused():
    with pytest.raises(OpgapError, match=r"does not apply to aten\.tanh"):
        rewritten(torch.tanh, REAL, "identity")


def test_operators_in_float32_pass_each_other_what_fp16_cannot_hold():
    model, (x,) = shapes.overflowing()
    expected = model(x)
    module = torch.export.export(model.half(), (x.half(),)).module()
    assert module(x.half()).isinf().any()
    keep_in_float32(module, Operators(modules=["0", "1", "2", "3"]))
    torch.testing.assert_close(module(x.half()), expected.half(), rtol=0.01, atol=0)
