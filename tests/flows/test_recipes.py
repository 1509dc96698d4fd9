"""Targets from an ExportRecipe."""

import pytest

from tests.helpers import ROOT, fix

pytestmark = pytest.mark.system
RECIPES = "int8", "with_a_wrong_pass", "no_recipe"


@pytest.fixture(scope="module")
def run(sweep):
    targets = [{"recipe": f"{ROOT}/tests/scripts/recipes.py:{name}"} for name in RECIPES]
    return sweep(["tests.models.cases:healthy"], targets)


def test_a_recipe_is_measured_with_the_handles_of_any_other_target(run, precisions):
    cell, stock = run.cell("healthy/int8"), precisions.cell("healthy/xnnpack-int8")
    assert (cell.verdict, cell.operators, cell.taps_faithful) == ("pass", stock.operators, True)
    assert (cell.files.handles, cell.sqnr_db) == (stock.files.handles, pytest.approx(stock.sqnr_db))


def test_its_wrong_pass_is_named_and_fix_leaves_it_out(run, store):
    name = "healthy/with_a_wrong_pass"
    (culprit,) = run.cell(name).culprits
    assert (culprit.pass_name, culprit.ops) == ("CheapGates", ("aten.sigmoid.default",))
    cell = fix(store, run, name).cell(name)
    assert (cell.verdict, "skip_passes: [CheapGates]" in cell.cure.sweep_lines) == ("pass", True)


def test_a_function_that_returns_no_recipe_is_told_so(run):
    assert "must return an executorch.export.ExportRecipe" in run.cells[-1].error.message
