"""OpenVINO's real quantizer and compiler, on the wheel's runtime."""

import pytest

from opgap.configs.backends import target_of
from opgap.tasks.backends.openvino.target import saturates
from tests.helpers import fix

HEALTHY = "tests.models.cases:healthy"
INT8 = {"backend": "openvino", "precision": "int8"}


def test_operators_can_leave_the_delegate_and_the_quantizer(sweep):
    changes = {
        "rules": {"keep_on_cpu": {"ops": "max_pool2d"}},
        "overrides": {"modules": "0", "use": "float"},
    }
    run = sweep([HEALTHY], [{**INT8, "weight_bits": 7, **changes}])
    (cell,) = run.cells
    assert (cell.verdict, cell.partitions, cell.taps_faithful) == ("pass", 2, True)
    assert (cell.operators.measured, cell.warnings) == (cell.operators.total, ())
    rows = {row["module"]: row for row in run.gaps(cell.name).to_pylist()}
    assert (rows["0"]["quantization_sqnr_db"] or 200) > 100 > rows["6"]["quantization_sqnr_db"]


@pytest.mark.system
def test_without_vnni_the_saturation_is_named_and_fix_takes_a_bit_off_the_weights(sweep, store):
    run = sweep([HEALTHY], [INT8])
    (cell,) = run.cells
    assert (cell.operators.measured, cell.taps_faithful) == (cell.operators.total, True)
    assert cell.verdict == ("gap" if saturates() else "pass")
    if saturates():
        assert all("aten.conv2d.default" in it.ops and "VNNI" in it.advice for it in cell.culprits)
        (cured,) = fix(store, run).cells
        assert (cured.verdict, cured.cure.changes) == (
            "pass",
            ("Give every operator 7-bit weights.",),
        )
        assert cured.operators.delegated == cured.operators.total


def test_only_products_are_suspected_of_saturating(monkeypatch):
    monkeypatch.setattr("opgap.tasks.backends.openvino.target.saturates", lambda: True)
    ops = "aten.conv2d.default", "aten.linear.default", "aten.upsample_bilinear2d.vec"
    assert [bool(target_of(**INT8).known_fault([op])) for op in ops] == [True, True, False]
