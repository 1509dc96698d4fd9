"""Scalars from the caller to the program, and from the program to its delegates."""

import pytest

from tests.helpers import NEEDS_VULKAN, stored_values
from tests.models import sized


@pytest.fixture(
    scope="module", params=["xnnpack-fp32", pytest.param("vulkan-fp32", marks=NEEDS_VULKAN)]
)
def cells(request, sweep, tmp_path_factory):
    run = sweep(sized.scalar_models(tmp_path_factory.mktemp("scalars")), [request.param])
    return {cell.model: cell for cell in run.cells}


def test_every_form_passes_with_a_delegate_and_every_operator_measured(cells):
    for cell in cells.values():
        assert (cell.verdict, cell.undelegated) == ("pass", False), cell.error
        assert cell.operators.measured == cell.operators.total


def test_an_int_and_a_bool_fill_scalar_tensors(cells):
    inputs = cells["scalars_in"].files.inputs
    assert stored_values(inputs, "input", output_index=1) == [5, -2]
    assert stored_values(inputs, "input", output_index=2) == [True, False]


def test_an_int_that_varies_becomes_a_tensor_and_the_cell_says_so(cells):
    cell = cells["prefix"]
    counts = stored_values(cell.files.device, "symbolic", debug_handle=1)
    assert sorted(set(counts)) == [size.dims["n"] for size in cell.sizes] == [1, 3, 4, 5, 6, 7]
    assert list(map(len, stored_values(cell.files.device, "output"))) == counts
    assert any("'count' as an int64 scalar tensor" in warning for warning in cell.warnings)


def test_an_item_of_a_tensor_is_stored_under_its_handle(cells):
    assert stored_values(cells["window"].files.device, "symbolic") == [2, 5]


def test_a_size_is_returned_as_an_int_a_tensor_and_a_bool_among_constants(cells):
    cell = cells["counting"]
    for size in cell.sizes:
        twice = size.dims["n"] * 2
        rows, *scalars = stored_values(cell.files.device, "output", sample=size.samples[0])
        assert [len(rows), *scalars] == [twice, twice, twice + 1, twice > 8]


def test_outputs_are_found_behind_a_mutated_buffer(cells):
    cell = cells["accumulating"]
    assert [output.sqnr_db > 100 for output in cell.outputs] == [True, True]
    assert cell.differs_from_stock == cell.target.startswith("vulkan")
