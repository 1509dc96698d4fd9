"""No pass for what a user's own call gets wrong, and no blame for an operator that is right."""

from pathlib import Path

import pytest
import torch

from opgap.artifacts.report.wording import finding_text
from tests.helpers import eager_model, fix, plain_recipe, shipped_bytes, stock_program
from tests.models import misleading

MODELS = misleading.__name__
pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def transposed(sweep):
    return sweep([f"{MODELS}:transposed_example"], ["xnnpack-fp32", "portable-fp32"], search_s=600)


def test_an_examples_strides_fail_here_as_they_do_in_a_plain_script(transposed):
    delegated, portable = transposed.cells
    module, inputs = eager_model(misleading.transposed_example)
    (noise,) = plain_recipe(module, inputs, {}, "xnnpack-fp32")
    assert not torch.allclose(noise, module(*inputs), atol=0.1)
    assert shipped_bytes(delegated) == [noise.numpy().tobytes()]
    assert (delegated.verdict, portable.verdict) == ("gap", "error")
    for cell in transposed.cells:
        assert "strides" in cell.culprits[0].finding
        assert ".contiguous()" in cell.culprits[0].advice


def test_contiguous_inputs_are_the_cure(transposed, store):
    for cell in fix(store, transposed).cells:
        assert (cell.verdict, cell.options["contiguous_inputs"]) == ("pass", True)
        assert "contiguous" in cell.cure.script_lines


def test_they_give_the_program_of_a_plain_script_also_from_a_channels_last_example(sweep):
    target = {"backend": "xnnpack", "precision": "fp32", "contiguous_inputs": True}
    (cell,) = sweep([f"{MODELS}:decoded_picture"], [target], taps="failing").cells
    module, (picture,) = eager_model(misleading.decoded_picture)
    stock = stock_program(module, (picture.contiguous(),), {}, "xnnpack-fp32")
    assert (cell.verdict, Path(cell.files.program).read_bytes() == stock) == ("pass", True)


def test_a_result_that_a_later_cond_overwrites_is_no_culprit(sweep):
    run = sweep([f"{MODELS}:overwritten_result"], ["portable-fp32"], search_s=600)
    (culprit,) = run.cells[0].culprits
    assert (culprit.cause, culprit.ops.count("higher_order.cond")) == ("interaction", 2)
    assert "return level * torch.cond(" in culprit.finding


def test_a_backends_culprit_says_whether_it_was_wrong_alone_and_a_pass_pays_nothing(sweep, cases):
    models = [f"tests.models.cases:{name}" for name in ("fractional_resize", "healthy")]
    wrong, right = sweep(models, ["xnnpack-fp32"], search_s=600).cells
    untried = cases.cell(wrong.name)
    assert (wrong.culprits[0].fails_alone, untried.culprits[0].fails_alone) == (True, None)
    assert "wrong outside the model too" in finding_text(wrong, wrong.culprits[0])
    assert "not tried outside" in finding_text(untried, untried.culprits[0])
    assert (len(wrong.trials), right.trials) == (1, ())
