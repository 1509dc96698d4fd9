"""The terms that the estimate adds up are those of PyTorch's own operators."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from opgap.tasks.engine.compare.half.sums import sums_of

SMALL = st.integers(1, 3)
aten = torch.ops.aten


def assert_same_terms(operator, args):
    output = operator(*args)
    sums = sums_of(operator, args, output)
    inputs, weights = sums.factors(torch.unravel_index(torch.arange(output.numel()), output.shape))
    assert inputs.shape == (output.numel(), sums.length)
    bias = 0 if sums.bias is None else sums.bias
    torch.testing.assert_close((inputs * weights).sum(1).reshape(output.shape) + bias, output)


@given(SMALL, SMALL, SMALL, SMALL, SMALL, st.integers(0, 2), st.booleans())
def test_of_a_convolution(axes, groups, kernel, stride, dilation, padding, is_transposed):
    torch.manual_seed(0)
    image = torch.randn(2, 2 * groups, *range(7, 7 + axes))
    shape = (2 * groups, 3) if is_transposed else (3 * groups, 2)
    weight, bias = torch.randn(*shape, *[kernel] * axes), torch.randn(3 * groups)
    options = [stride] * axes, [padding] * axes, [dilation] * axes, is_transposed, [0] * axes
    assert_same_terms(aten.convolution.default, (image, weight, bias, *options, groups))


@given(SMALL, SMALL, SMALL)
def test_of_products(rows, depth, columns):
    torch.manual_seed(0)
    left, right = torch.randn(2, rows, depth), torch.randn(2, depth, columns)
    assert_same_terms(aten.bmm.default, (left, right))
    assert_same_terms(aten.addmm.default, (torch.randn(columns), left[0], right[0]))


def test_a_sum_of_ones_stalls_where_fp16_runs_out_of_integers():
    left, right = torch.ones(2, 3000), torch.ones(3000, 1)
    output = F.linear(left, right.T)
    errors, terms = sums_of(aten.mm.default, (left, right), output).errors(output, torch.arange(2))
    assert (errors.tolist(), terms) == ([2048 - 3000] * 2, 3000)
