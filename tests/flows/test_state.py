"""Models with state and with loops."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import RUNNER, eager_model, opgap_command, stock_runtime, stored_values
from tests.models import stateful

MODELS = "tests.models.stateful"


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    file = tmp_path_factory.mktemp("state") / "frames.npy"
    np.save(file, np.random.default_rng(0).normal(size=(3, 1, 16)).astype("float32"))
    return file


@pytest.fixture(scope="module")
def leaking(sweep, frames):
    model = {"source": f"{MODELS}:leaky", "inputs": str(frames), "calls": 4}
    return sweep([model], ["xnnpack-fp32", "xnnpack-int8"])


@pytest.fixture(scope="module")
def run(sweep):
    names = "delay_line", "wrong_in_its_input", "scan_filter", "scan_ring_index", "map_ring_index"
    return sweep([f"{MODELS}:{name}" for name in (*names, "forgetful", "ring")], ["xnnpack-fp32"])


def cell_of(run, model):
    return run.cell(f"{model}/xnnpack-fp32")


def test_each_sample_goes_on_with_the_inputs_that_follow_it(leaking, frames):
    cell, given = leaking.cells[0], np.load(frames).tolist()
    assert stored_values(cell.files.inputs, "input", sample=1) == [given[it] for it in (1, 2, 0, 1)]
    assert [(it.sample, it.call, it.verdict) for it in cell.calls] == [
        (sample, call, "pass") for sample in range(3) for call in range(4)
    ]
    assert (cell.repeats_differ, cell.operators.measured) == (False, cell.operators.total)


def test_state_is_stored_after_every_call_on_both_sides(leaking, frames):
    cell, (module, _) = leaking.cells[0], eager_model(stateful.leaky)
    (state,) = cell.state
    for call, index in enumerate((2, 0, 1, 2)):
        with torch.no_grad():
            module(torch.from_numpy(np.load(frames)[index]))
        for side in ("device", "reference"):
            stored = leaking.tensor(cell.name, state.handle, side=side, sample=2, call=call)
            np.testing.assert_allclose(stored, module.level, atol=1e-5)


def test_each_calls_figure_is_what_the_shipped_program_gives_by_hand(leaking, frames):
    cell, (module, _) = leaking.cells[1], eager_model(stateful.leaky)
    method = stock_runtime().load_program(Path(cell.files.program)).load_method("forward")
    for call, index in zip(cell.calls, (0, 1, 2, 0), strict=False):
        x = torch.from_numpy(np.load(frames)[index])
        right, (wrong,) = module(x).detach(), method.execute([x])
        by_hand = 20 * torch.log10(right.norm() / (right - wrong).norm())
        assert call.sqnr_db == pytest.approx(float(by_hand), abs=0.01)


def test_state_that_the_quantizer_has_lost_is_the_culprit(leaking):
    cell = leaking.cells[1]
    assert (cell.verdict, {it.cause for it in cell.culprits}) == ("gap", {"quantization"})
    assert any(
        "'level'" in culprit.finding and culprit.first_call == 1 for culprit in cell.culprits
    )


def test_a_lost_write_is_a_gap_from_the_call_that_reads_it(run):
    cell = cell_of(run, "delay_line")
    assert [call.verdict for call in cell.calls] == ["pass"] * 2 + ["gap"] * 6
    (culprit,) = cell.culprits
    assert (culprit.ops, culprit.first_call) == (("aten.copy_.default",) * 2, 2)
    assert "self.older.copy_(self.newer)" in culprit.source
    assert [(it.name, it.first_call) for it in cell.state] == [("older", 1), ("newer", None)]
    assert cell.error_grows is False


def test_one_call_is_as_before(sweep):
    (cell,) = sweep([{"source": f"{MODELS}:delay_line", "calls": 1}], ["xnnpack-fp32"]).cells
    assert (cell.verdict, len(cell.calls)) == ("pass", 1)


def test_with_state_one_sample_goes_back_and_forth_between_sizes(sweep):
    model = {"source": f"{MODELS}:summing", "dims": {"n": [2, 5]}, "shapes": {"frames": ["n", 8]}}
    (cell,) = sweep([{**model, "sizes": [2, 5], "calls": 3}], ["portable-fp32"]).cells
    given = stored_values(cell.files.inputs, "input", sample=cell.inputs.samples - 1)
    assert (cell.verdict, [*map(len, given)]) == ("pass", [5, 2, 5])


def test_writes_through_views_are_state_too_and_no_view_is_suspected(run):
    cell = cell_of(run, "ring")
    assert (cell.verdict, cell.warnings, len(cell.calls)) == ("pass", (), 8)
    assert [(it.name, it.sqnr_db) for it in cell.state] == [("frames", 200)]


def test_an_export_that_differs_in_a_later_call_is_blamed_where_it_begins(run):
    (culprit,) = cell_of(run, "forgetful").culprits
    assert (culprit.cause, culprit.modules, culprit.first_call) == ("export", ("1",), 1)


def test_a_write_to_an_input_is_compared(run):
    cell = cell_of(run, "wrong_in_its_input")
    assert [(it.name, bool(it.problem)) for it in cell.outputs] == [
        ("output", False),
        ("arg1 (written)", True),
    ]
    assert [culprit.ops for culprit in cell.culprits] == [("aten.remainder.Scalar",)]


def test_a_loops_body_is_measured_at_every_step(run):
    cell = cell_of(run, "scan_filter")
    assert (cell.verdict, cell.operators.measured, cell.operators.total) == ("pass", 5, 5)
    (tanh,) = (row for row in run.gaps(cell.name).to_pylist() if "tanh" in row["op"])
    (x,) = eager_model(stateful.scan_filter)[1]
    np.testing.assert_allclose(
        run.tensor(cell.name, tanh["debug_handle"]), (x * 2).tanh(), atol=1e-6
    )


@pytest.mark.parametrize(
    ("model", "loop"), [("scan_ring_index", "scan"), ("map_ring_index", "map")]
)
def test_a_fault_in_a_body_is_blamed_there(run, model, loop):
    cell = cell_of(run, model)
    (culprit,) = cell.culprits
    assert (culprit.ops, f"body of a {loop}" in culprit.finding) == (
        ("aten.remainder.Scalar",),
        True,
    )
    assert culprit.effect_sqnr_db == pytest.approx(cell.sqnr_db, abs=0.05)


@pytest.mark.parametrize(
    "model", ["scan_ring_index", pytest.param("delay_line", marks=pytest.mark.big)]
)
def test_their_repro_scripts_show_the_fault(run, store, model, tmp_path):
    cell = cell_of(run, model).name
    done = opgap_command("repro", run.id, cell, "--store", store, "--output", tmp_path)
    assert done.stdout.startswith("Confirmed"), done.stdout + done.stderr


@pytest.mark.big
def test_a_while_loop_that_executorch_cannot_lower_is_named_and_reproduced(sweep, store, tmp_path):
    run = sweep([f"{MODELS}:while_counting"], ["portable-fp32"], search_s=600)
    (cell,) = run.cells
    assert [culprit.ops for culprit in cell.culprits] == [("higher_order.while_loop",)]
    done = opgap_command("repro", run.id, cell.name, "--store", store, "--output", tmp_path)
    assert done.stdout.startswith("Confirmed"), done.stdout + done.stderr


def test_a_runner_keeps_the_state_if_it_can_and_else_later_calls_are_not_run(sweep, run, tmp_path):
    plain = tmp_path / "executor_runner"
    plain.write_text(
        f'#!/bin/sh\ncase "$*" in *--help*|*--calls*) exit 1;; esac\nexec {RUNNER} "$@"\n'
    )
    plain.chmod(0o755)
    runners = {"session": RUNNER, "plain": str(plain)}
    targets = [{"name": name, "backend": "xnnpack", "device": it} for name, it in runners.items()]
    both = sweep([f"{MODELS}:delay_line"], targets)
    session, afresh = both.cells
    here = cell_of(run, "delay_line")
    assert [call.verdict for call in session.calls] == [call.verdict for call in here.calls]
    assert session.culprits[0].finding == here.culprits[0].finding
    assert [call.verdict for call in afresh.calls] == ["pass"] + ["not_run"] * 7
    assert (afresh.verdict, afresh.not_run_reason[:24]) == ("not_run", "Later calls were not run")
    assert afresh in both.report.failing_cells(strict=True)


def test_show_gives_the_calls_and_a_later_calls_tensor(run, store):
    cell = cell_of(run, "delay_line")
    shown = opgap_command("show", run.id, cell.name, "--store", store, COLUMNS=200).stdout
    assert all(it in shown for it in ("It goes wrong at call 2.", "write to older"))
    words = "--handle", cell.state[0].handle, "--store", store, "--call"
    sides = json.loads(opgap_command("show", run.id, cell.name, *words, 3, "--json").stdout)
    assert (np.any(sides["device"]["data"]), np.any(sides["reference"]["data"])) == (False, True)
    assert "calls are 0 to 7" in opgap_command("show", run.id, cell.name, *words, 8).stderr
