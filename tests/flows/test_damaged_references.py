"""A script that loses the numbers before it exports is compared with the model from before."""

import pytest

from opgap.artifacts.report.wording import verdict_text
from tests.helpers import ROOT

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def cells(sweep):
    return sweep([{"script": str(ROOT / "tests/scripts/damaged.py")}], [], search_s=600).cells


def test_a_cast_that_overflows_is_a_gap_and_one_that_fits_passes(cells):
    overflowing, fitting = cells[:2]
    assert [(it.modules[0], it.cause) for it in overflowing.culprits] == [("0", "overflow")]
    assert [it.name for it in overflowing.steps if it.lost_them] == ["the cast to float16"]
    assert (fitting.verdict, 50 < fitting.sqnr_db < 90) == ("pass", True)
    assert {it.compared_with for it in cells[:4]} == {"float32"}


def test_a_layer_that_is_swapped_for_a_quantized_one_is_compared_with_the_float_layer(cells):
    coarse, fine = cells[2:4]
    assert (coarse.verdict, coarse.sqnr_db < 10, coarse.limit_db) == ("gap", True, 20)
    assert [(it.modules[0], it.cause) for it in coarse.culprits] == [("0", "quantization")]
    assert (fine.verdict, 35 < fine.sqnr_db < 60) == ("pass", True)


def test_where_there_never_was_a_float_model_the_verdict_says_so(cells):
    assert (cells[4].verdict, cells[4].sqnr_db > 100) == ("pass", True)
    assert verdict_text(cells[4]).endswith("against the quantized model")


def test_the_model_from_before_is_found_also_inside_a_wrapper(cells):
    assert [(it.verdict, it.culprits[0].cause) for it in cells[5:]] == [
        ("gap", "quantization"),
        ("gap", "overflow"),
    ]
