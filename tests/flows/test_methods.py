"""Several methods in one program, and the app's own loop."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import opgap
from opgap.tasks.devices.contents import read_contents
from tests.helpers import ROOT, RUNNER
from tests.models import stateful

MODELS = "tests.models.stateful"
DRIVEN = {"source": f"{MODELS}:driven", "sizes": {"listen.frames.0": [2, 12]}}


@pytest.fixture(scope="module")
def run(sweep):
    names = "misled", "driven_past_its_shapes"
    return sweep([DRIVEN, *(f"{MODELS}:{name}" for name in names)], ["xnnpack-fp32"])


def test_the_methods_share_one_program_and_their_state(run):
    cell = run.cells[0]
    assert (cell.verdict, cell.operators.measured) == ("pass", cell.operators.total)
    assert read_contents(Path(cell.files.program).read_bytes()).keys() == {
        "listen",
        "speak",
        "forget",
    }
    assert [call.method for call in cell.calls if call.sample == 0] == [
        "listen",
        "speak",
        "speak",
        "forget",
    ] * 2
    assert {state.name for state in cell.state} == {"seen", "speak_seen"}
    assert [(*size.dims.values(), size.verdict) for size in cell.sizes] == [
        (2, "pass"),
        (12, "pass"),
    ]


def test_handles_are_unique_across_methods(run):
    cell = run.cells[0]
    handles = pq.read_table(cell.files.handles).to_pylist()
    assert [row["debug_handle"] for row in handles] == [*range(1, len(handles) + 1)]
    owner = {row["debug_handle"]: row["method"] for row in handles}
    tensors = pq.read_table(cell.files.device, filters=[("kind", "=", "operator")]).to_pylist()
    assert {(row["method"] == owner[row["debug_handle"]], row["method"]) for row in tensors} == {
        (True, "listen"),
        (True, "speak"),
    }
    (stem,) = (it for it in handles if it["module"] == "stem")
    lengths = [len(run.tensor(cell.name, stem["debug_handle"], call=call)) for call in (0, 4)]
    assert lengths == [3, 11]


def test_calls_are_teacher_forced_and_the_loop_also_runs_free(run):
    (free,), cell = run.cells[0].free_runs, run.cells[1]
    assert (free.matches, free.calls, free.device_result) == (True, 8, free.reference_result)
    assert [call.verdict for call in cell.calls] == ["gap"] + ["pass"] * 5
    assert [(it.method, it.ops, it.first_call) for it in cell.culprits] == [
        ("wrap", ("aten.remainder.Scalar",), 0)
    ]
    (free,) = cell.free_runs
    assert (free.first_divergence, free.reference_result, free.device_result) == (
        1,
        "[8, 2, 4]",
        "[-6, -12, -10]",
    )


def test_a_drive_that_leaves_the_examples_shapes_is_told_what_to_declare(run):
    assert "'frames' has shape [3, 8]" in run.cells[2].error.message
    assert "dynamic_shapes" in run.cells[2].error.message


def test_without_a_drive_each_method_is_called_in_turn_also_from_a_test():
    cell = opgap.check(stateful.undriven(), target="portable-fp32")
    assert (cell.verdict, cell.free_runs) == ("pass", ())
    # Its example has only the token 0, so three samples are added.
    assert [call.method for call in cell.calls] == ["listen", "speak", "forget"] * 8 * 4


@pytest.mark.system
def test_the_loop_runs_through_a_runner_and_on_a_finished_program(sweep, run):
    targets = [{"backend": "xnnpack", "device": RUNNER}, {"program": run.cells[0].files.program}]
    for cell in sweep([DRIVEN], targets).cells:
        assert [call.verdict for call in cell.calls] == ["pass"] * len(run.cells[0].calls)
        assert cell.free_runs == run.cells[0].free_runs


@pytest.mark.system
def test_a_scripts_methods_are_checked_each_with_its_own_steps(sweep):
    right, spoiled, apart = sweep([{"script": str(ROOT / "tests/scripts/methods.py")}], []).cells
    assert (right.verdict, right.warnings, right.taps_faithful) == ("pass", (), True)
    assert (right.operators.measured, right.operators.delegated) == (6, 3)
    assert [(it.method, it.pass_name) for it in spoiled.culprits] == [("read", "CheapGates")]
    assert [(it.method, "'total'" in it.finding) for it in apart.culprits] == [("write", True)]
    assert "share_mutable_buffers=True" in apart.culprits[0].advice


@pytest.mark.system
def test_qnn_and_a_bundle_of_ir_know_each_method_by_its_name(sweep):
    qnn, nxp = sweep([f"{MODELS}:two_layers"], ["qnn-fp16", "nxp-int8"]).cells
    assert (qnn.verdict, qnn.operators.delegated, qnn.free_runs[0].matches) == ("pass", 2, True)
    assert (nxp.verdict, nxp.ran_on, nxp.operators.delegated) == ("pass", "ir", 2)


@pytest.mark.system
def test_a_drive_that_varies_in_size_is_not_run_where_shapes_are_fixed(sweep):
    strict = {"backend": "xnnpack", "precision": "fp16", "min_sqnr_db": 120}
    qnn, half = sweep([f"{MODELS}:growing"], ["qnn-fp16", strict]).cells
    assert [call.verdict for call in qnn.calls if call.sample == 0] == ["not_run"] * 2
    assert (qnn.verdict, "drive was not run" in qnn.not_run_reason) == ("not_run", True)
    assert half.free_runs[0].first_item == 0
