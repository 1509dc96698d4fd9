"""Ruined programs whose outputs look right as a whole, and sound ones that look like them."""

import numpy as np
import pytest
import torch

from opgap.artifacts.report.wording import verdict_text
from tests.helpers import fix
from tests.models import ruined

ACCURACY = {"accuracy": {"max_drop": 0.01}}


def source(function, **fields):
    return {"source": f"tests.models.ruined:{function}", **fields}


@pytest.fixture(scope="module")
def in_int8(sweep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ruined")

    def saved(name, **arrays):
        np.savez(folder / name, **arrays)
        return str(folder / name)

    x, labels = ruined.labelled(30)
    heads = {
        "inputs": saved("heads.npz", x=x, y=x, label=labels),
        "calibration": saved("wide.npz", x=x, y=x * 1000),
    }
    one_row = {
        "inputs": saved("one.npz", input=x[:1], label=labels[:1]),
        "calibration": saved("outlier.npz", input=x * 1000),
    }
    models = [
        *map(source, ("detector", "detector_in_one_range", "one_layer_detector")),
        *map(source, ("sound_behind_zeros", "dead")),
        source("small_object", calibration=saved("mask.npz", input=torch.eye(100, 2)[None] * 1000)),
        source("two_heads", **heads, metrics=ACCURACY, min_sqnr_db=30),
        source("three_classes", **one_row, metrics=ACCURACY),
    ]
    return sweep(models, ["xnnpack-int8"], search_s=600)


def int8(run, name):
    return run.cell(f"{name}/xnnpack-int8")


def test_scores_that_share_the_scale_of_boxes_are_a_gap_at_the_join(in_int8):
    cell = int8(in_int8, "detector")
    assert (cell.sqnr_db > 40, verdict_text(cell).endswith("dB in a part")) == (True, True)
    assert [(it.ops, it.cause) for it in cell.culprits] == [(("aten.cat.default",), "quantization")]
    assert int8(in_int8, "detector_in_one_range").verdict == "pass"


def test_fix_gives_the_scores_back(in_int8, store):
    cell = int8(fix(store, in_int8, "detector/xnnpack-int8"), "detector")
    assert (cell.verdict, cell.cure.before.sqnr_db < 3, cell.lowest_db > 30) == ("pass", True, True)


def test_a_collapsed_channel_is_found_where_nothing_is_joined(in_int8):
    cell = int8(in_int8, "one_layer_detector")
    assert (cell.verdict, cell.outputs[0].problem[:19]) == ("gap", "channel 4 of axis 2")
    assert "share one scale" in cell.culprits[0].finding


def test_a_mask_that_loses_its_foreground_is_a_gap(in_int8):
    cell = int8(in_int8, "small_object")
    assert (cell.verdict, cell.outputs[0].agreement) == ("gap", 0.96)


def test_accuracy_on_one_head_does_not_excuse_the_other(in_int8):
    cell = int8(in_int8, "two_heads")
    assert (cell.verdict, cell.metrics[0].holds) == ("gap", True)
    assert [(it.checks[0].kind, bool(it.problem)) for it in cell.outputs] == [
        ("metric", False),
        ("tensor", True),
    ]
    assert cell.culprits[0].modules == ("boxes",)


def test_accuracy_on_one_sample_excuses_nothing(in_int8):
    cell = int8(in_int8, "three_classes")
    assert (cell.verdict, cell.metrics[0].holds) == ("gap", True)
    assert "at least 20" in cell.metrics[0].why_not


def test_a_sound_model_on_zeros_is_calibrated_on_the_added_samples_too(in_int8):
    cell = int8(in_int8, "sound_behind_zeros")
    assert (cell.verdict, cell.inputs.added_samples) == ("pass", 3)


def test_outputs_that_never_vary_earn_no_pass_in_int8(in_int8):
    cell = int8(in_int8, "dead")
    assert (cell.verdict, "can show no fault" in cell.not_run_reason) == ("not_run", True)


@pytest.fixture(scope="module")
def in_float(sweep):
    names = "resize_behind_zeros", "resize_behind_a_maximum", "tied_maxima", "counts_in_python"
    run = sweep([*map(source, (*names, "dead", "overflows_as_it_comes"))], ["xnnpack-fp32"])
    return {cell.model: cell for cell in run.cells}


@pytest.mark.parametrize(("name", "is_hidden"), [("zeros", False), ("a_maximum", True)])
def test_a_fault_that_the_example_hides_is_a_gap(in_float, name, is_hidden):
    cell = in_float[f"resize_behind_{name}"]
    assert (cell.verdict, verdict_text(cell) == "gap in an operator") == ("gap", is_hidden)
    assert [(it.modules, it.is_hidden) for it in cell.culprits] == [(("1",), is_hidden)]


def test_neither_a_tie_nor_a_dead_output_whose_operators_are_right_is_an_alarm(in_float):
    assert [in_float[it].verdict for it in ("tied_maxima", "dead")] == ["pass", "pass"]


def test_state_that_the_export_has_lost_shows_in_the_second_call(in_float):
    assert [it.verdict for it in in_float["counts_in_python"].calls[:2]] == ["pass", "gap"]


def test_a_model_that_comes_in_fp16_and_overflows_earns_no_pass(in_float):
    cell = in_float["overflows_as_it_comes"]
    assert (cell.verdict, "has NaN or Inf in PyTorch" in cell.not_run_reason) == ("not_run", True)
    assert verdict_text(cell).endswith("against the float16 model")


def test_numbered_folders_are_taken_in_the_order_that_fits_the_model(sweep, tmp_path):
    orders = {"as_text": sorted(range(12), key=str), "as_numbers": range(12)}
    for name, order in orders.items():
        for output, folder in enumerate(order):
            (tmp_path / name / str(folder)).mkdir(parents=True)
            np.save(tmp_path / name / f"{folder}/a.npy", np.eye(12, dtype="float32")[[output]])
    models = [
        source("twelve_classes", name=it, inputs=str(tmp_path / it), metrics=ACCURACY)
        for it in orders
    ]
    cells = sweep(models, ["portable-fp32"], taps="failing").cells
    assert [(it.verdict, it.metrics[0].reference) for it in cells] == [("pass", 1.0)] * 2
    assert ["as ImageFolder does" in it.warnings[0] for it in cells] == [True, False]
