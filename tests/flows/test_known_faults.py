"""Real faults of ExecuTorch 1.6, found by the general method."""

import pytest

from tests.helpers import eager_model, plain_recipe, shipped_bytes
from tests.models import cases as models


@pytest.mark.parametrize(
    "name",
    [
        "healthy/portable-fp32",
        "healthy/xnnpack-fp32",
        "fractional_resize/portable-fp32",
        "clamp_then_relu/portable-fp32",
    ],
)
def test_healthy_cells_pass_without_a_culprit(cases, name):
    cell = cases.cell(name)
    assert (cell.verdict, cell.culprits, cell.ran_on) == ("pass", (), "host")
    assert cell.sqnr_db > 120


def test_every_compute_operator_is_measured_with_faithful_taps(cases, precisions):
    for cell in (*cases.cells, *precisions.cells):
        assert cell.operators.measured == cell.operators.total > 0, cell.name
        assert cell.taps_faithful, cell.name


def test_the_fractional_resize_is_blamed_at_the_line_that_made_it(cases):
    cell = cases.cell("fractional_resize/xnnpack-fp32")
    assert (cell.verdict, round(cell.sqnr_db, 1)) == ("gap", 16.0)
    assert cell.operators.model_dump() == {"total": 5, "measured": 5, "delegated": 5}
    (culprit,) = cell.culprits
    assert (culprit.handles, culprit.modules, culprit.cause) == ((4,), ("3",), "backend")
    assert culprit.ops == ("aten.upsample_bilinear2d.vec",)
    assert "cases.py" in culprit.source
    assert "nn.Upsample(" in culprit.source


def test_operators_after_the_fault_inherit_its_error_but_have_none_of_their_own(cases):
    last = cases.gaps("fractional_resize/xnnpack-fp32").to_pylist()[-1]
    assert last["accumulated_sqnr_db"] < 20
    assert last["local_sqnr_db"] > 120


def test_a_fault_inside_a_fusion_names_the_whole_group(cases):
    cell = cases.cell("clamp_then_relu/xnnpack-fp32")
    assert (cell.verdict, round(cell.sqnr_db, 1)) == ("gap", -14.8)
    (culprit,) = cell.culprits
    assert {"3", "4"} <= set(culprit.modules)


@pytest.mark.parametrize("target", ["portable-fp32", "xnnpack-fp32"])
def test_a_wrong_integer_kernel_is_blamed_at_its_lambda(cases, target):
    cell = cases.cell(f"wrapped_index/{target}")
    assert (cell.verdict, round(cell.sqnr_db, 1)) == ("gap", -5.3)
    (culprit,) = cell.culprits
    assert (culprit.ops, culprit.modules) == (("aten.remainder.Scalar",), ("1",))
    assert "ids % 7" in culprit.source
    assert "portable kernel" in culprit.finding


def test_only_a_cell_without_delegates_is_flagged(cases):
    assert cases.cell("healthy/portable-fp32").undelegated
    assert not cases.cell("healthy/xnnpack-fp32").undelegated


def test_errors_name_their_stage_and_spare_the_other_cells(sweep):
    names = "cases:prelu_on_sequence", "cases:grey_channels_last", "shapes:failing_to_load"
    run = sweep([f"tests.models.{name}" for name in (*names, "cases:healthy")], ["xnnpack-fp32"])
    stages = [cell.error and cell.error.stage for cell in run.cells]
    assert stages == ["lower", "execute", "export", None]
    assert [cell.verdict for cell in run.cells] == ["error", "error", "error", "pass"]
    assert list(run.cells[0].stages.values())[3:] == ["failed", "skipped", "skipped"]
    assert (run.cells[1].sqnr_db, run.cells[1].ran_on) == (None, None)
    assert "weights.ckpt is not there" in run.cells[2].error.message
    assert not run.ok


@pytest.mark.parametrize(
    "target", ["portable-fp32", "xnnpack-fp32", "xnnpack-fp16", "xnnpack-int8"]
)
def test_the_shipped_outputs_are_those_of_the_plain_recipe(cases, precisions, target):
    cell = (cases if target.startswith("portable") else precisions).cell(f"healthy/{target}")
    module, args = eager_model(models.healthy)
    expected = [output.numpy().tobytes() for output in plain_recipe(module, args, {}, target)]
    assert shipped_bytes(cell) == expected
    assert not cell.differs_from_stock
