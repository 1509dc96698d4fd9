"""Faults planted in the real backend, so that blame stays tested when upstream fixes its own."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from opgap.tasks.graphs.gaps import measure
from tests.helpers import eager_model, plug_in
from tests.models import misleading
from tests.planting import PlantedTarget

POSITIONS = ["first", "middle", "left", "right", "last"]
PLANTS = {
    **{position: {"modules": [position]} for position in POSITIONS},
    "adjacent": {"modules": ["first", "middle"]},
    "nan": {"modules": ["left"], "fault": "nan"},
    "half": {"modules": ["right"], "precision": "fp16"},
    "quantized": {"modules": ["left"], "precision": "int8", "fault": "weights"},
    "hidden": {"modules": ["left"], "fault": "unless_tapped"},
    "brittle": {"modules": ["left"], "fault": "abort_if_tapped"},
}


@pytest.fixture(scope="module")
def planted(sweep, tmp_path_factory):
    targets = [{"name": name, "backend": "planted", **plant} for name, plant in PLANTS.items()]
    with pytest.MonkeyPatch.context() as patch:
        plug_in(patch, "planted", PlantedTarget)
        run = sweep(["tests.planting:forked"], targets, store=tmp_path_factory.mktemp("planted"))
    return {cell.target: cell for cell in run.cells}


def blamed(cell):
    return [(culprit.modules, culprit.cause) for culprit in cell.culprits]


@pytest.mark.parametrize("position", POSITIONS)
def test_a_fault_is_the_only_culprit_wherever_it_is(planted, position):
    assert blamed(planted[position]) == [((position,), "backend")]


def test_its_effect_accounts_for_the_whole_gap(planted):
    for position in POSITIONS:
        cell = planted[position]
        assert cell.culprits[0].effect_sqnr_db == pytest.approx(cell.sqnr_db, abs=0.05)


def test_adjacent_faults_are_both_found(planted):
    assert sorted(blamed(planted["adjacent"])) == [
        (("first",), "backend"),
        (("middle",), "backend"),
    ]


def test_a_nan_is_blamed_where_it_starts(planted):
    assert (planted["nan"].verdict, planted["nan"].sqnr_db) == ("gap", None)
    assert blamed(planted["nan"]) == [(("left",), "backend")]


def test_a_fault_stands_out_from_the_rounding_of_low_precision(planted):
    assert blamed(planted["half"]) == [(("right",), "backend")]
    assert blamed(planted["quantized"]) == [(("left",), "backend")]


def test_a_fault_that_its_tap_hides_is_found_with_fewer_taps(planted):
    cell = planted["hidden"]
    assert (cell.verdict, cell.taps_faithful) == ("gap", False)
    assert blamed(cell) == [(("left", ""), "interaction")]


def test_a_tap_that_aborts_the_backend_is_left_out(planted):
    cell = planted["brittle"]
    assert (cell.verdict, cell.operators.measured) == ("pass", cell.operators.total)
    assert any("SIGABRT" in warning for warning in cell.warnings)


def test_an_outlier_is_blamed_on_quantization_and_not_on_the_backend(sweep):
    run = sweep(["tests.models.shapes:outlier"], ["xnnpack-int8"])
    (cell,) = run.cells
    assert cell.verdict == "gap"
    assert blamed(cell)[0] == (("1",), "quantization")
    assert {culprit.cause for culprit in cell.culprits} == {"quantization"}
    assert not any(run.gaps(cell.name)["beyond_rounding"].to_pylist())


def test_residual_adds_are_ranked_by_their_harm_with_all_others_left_in_float(sweep):
    (cell,) = sweep(["tests.models.misleading:residual_stream"], ["xnnpack-int8"]).cells
    module, (x,) = eager_model(misleading.residual_stream)

    def with_only(layer):
        config = xnnpack_quantizer.get_symmetric_quantization_config()
        quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_module_name(layer, config)
        observed = prepare_pt2e(torch.export.export(module, (x,)).module(), quantizer)
        observed(x)
        return measure(module(x), convert_pt2e(observed)(x)).sqnr_db

    layers = [f"blocks.{at}" for at in range(4)]
    assert [it.modules[0] for it in cell.culprits] == sorted(layers, key=with_only)


def test_dynamic_quantization_is_not_mistaken_for_a_fault(sweep):
    target = {
        "backend": "xnnpack",
        "precision": "int8",
        "activations": "dynamic",
        "min_sqnr_db": 70,
    }
    (cell,) = sweep(["tests.planting:forked"], [target]).cells
    assert cell.verdict == "gap"
    assert {culprit.cause for culprit in cell.culprits} == {"quantization"}
    assert cell.operators.measured == cell.operators.total


def test_fp16_overflow_is_blamed_where_the_range_is_left(sweep):
    (cell,) = sweep(["tests.models.shapes:overflowing"], ["xnnpack-fp16"]).cells
    assert (cell.verdict, cell.sqnr_db) == ("gap", None)
    assert blamed(cell) == [(("2",), "overflow")]


def test_a_program_that_export_changed_is_blamed_on_export(sweep):
    (cell,) = sweep(["tests.models.shapes:frozen_by_export"], ["portable-fp32"]).cells
    assert blamed(cell) == [(("1",), "export")]


def test_an_operator_that_the_quantizer_drops_is_named(sweep):
    (cell,) = sweep(["tests.models.shapes:two_norms"], ["xnnpack-int8"]).cells
    assert blamed(cell)[0] == (("2",), "quantization")
    assert "dropped it" in cell.culprits[0].finding


def test_randomness_is_no_backend_fault_and_a_misread_layout_is(sweep):
    models = ["tests.models.shapes:always_dropping", "tests.models.shapes:strided"]
    random, strided = sweep(models, ["portable-fp32"]).cells
    assert (blamed(random), blamed(strided)) == ([(("1",), "export")], [(("1",), "backend")])
