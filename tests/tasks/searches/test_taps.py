"""Tapping only the cells that need it, and in several passes."""

import pyarrow.parquet as pq

from opgap.artifacts.runs.pruning import plan_pruning
from opgap.artifacts.store.opening import open_store
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.workers.messages import Blame
from tests.helpers import essence, opgap_command, rerun

CASES = [f"tests.models.cases:{name}" for name in ("healthy", "fractional_resize")]
DRIFTING = """\
import torch
def build():
    model = torch.nn.Linear(8, 8).eval()
    inputs = torch.randn(16, 8)
    inputs[0, 0] *= {outlier}
    model.weight.data[:, 0] = 0
    return model, (inputs,)
"""


def test_only_a_failing_cell_is_tapped_and_its_result_is_the_same(sweep, cases, tmp_path):
    run = sweep(CASES, ["xnnpack-fp32"], store=tmp_path, taps="failing")
    passing, failing = run.cells
    assert essence(failing) == essence(cases.cell(failing.name))
    assert (passing.verdict, passing.sqnr_db) == ("pass", cases.cell(passing.name).sqnr_db)
    assert (passing.taps_spared, passing.operators.measured, failing.taps_spared) == (
        True,
        0,
        False,
    )
    assert [len(open_store(tmp_path).names(kind)) for kind in ("shipped", "tapped")] == [2, 1]
    (first_table,) = plan_pruning(open_store(tmp_path), None, None).folders
    assert first_table.startswith("gaps/")
    shown = opgap_command("show", passing.name, "--store", tmp_path).stdout
    assert (shown.count("--taps all"), "Taps not needed" in shown) == (1, True)


def test_a_cell_that_passes_is_tapped_on_the_night_that_it_gets_worse(sweep, tmp_path):
    def night(outlier):
        (tmp_path / "model.py").write_text(DRIFTING.format(outlier=outlier))
        options = {"store": tmp_path / "store", "taps": "failing", "min_sqnr_db": 0}
        return sweep([f"{tmp_path}/model.py:build"], ["xnnpack-int8"], **options)

    runs = [night(outlier) for outlier in (1, 100, 100)]
    assert [run.cells[0].verdict for run in runs] == ["pass"] * 3
    assert [run.cells[0].operators.measured for run in runs] == [0, 1, 0]
    (change,) = runs[1].report.changes
    assert ("worse" in change.kinds, change.operators[0].ops) == (True, ("aten.linear.default",))
    assert "not measured before" in change.operators[0].what
    forced = rerun(tmp_path / "store", runs[1].id, from_stage="execute")
    assert forced.cells[0].operators.measured == 1


def test_taps_in_several_passes_give_the_same_tensors_and_culprits(sweep, cases, precisions, store):
    # Two of these models' tensors take 16 KB in fp32.
    targets = ["xnnpack-fp32", {"backend": "xnnpack", "precision": "int8", "tap_memory_mb": 4e-3}]
    small = (
        sweep(CASES[:1], targets[1:]).cells
        + sweep(CASES[1:], targets[:1], tap_memory_mb=1e-2).cells
    )
    for cell, run in zip(small, (precisions, cases), strict=True):
        whole = run.cell(cell.name)
        assert (cell.tap_passes, whole.tap_passes) == (2, 1)
        assert (essence(cell), cell.warnings) == (essence(whole), whole.warnings)
        order = [(name, "ascending") for name in ("kind", "debug_handle", "output_index")]
        tables = [pq.read_table(each.files.device).sort_by(order) for each in (cell, whole)]
        assert tables[0].equals(tables[1])


def test_a_tap_before_a_copy_that_leaves_the_delegate_does_no_harm(sweep):
    (cell,) = sweep(["tests.models.shapes:heads"], ["xnnpack-fp32"]).cells
    assert (cell.verdict, cell.warnings, cell.operators.measured) == ("pass", (), 3)


def test_a_fresh_worker_builds_the_taps_that_the_shipping_one_could_not(
    sweep, cases, tmp_path, monkeypatch
):
    run_job, left = RunContext.run_job, []

    def out_of_memory(context, title, *job):
        if not ("tapped" in title and context.worker):
            return run_job(context, title, *job)
        left.append(context.worker.job)
        raise StageFailed("The worker passed its memory limit.", blame=Blame.LIMIT)

    monkeypatch.setattr(RunContext, "run_job", out_of_memory)
    (cell,) = sweep(CASES[:1], ["xnnpack-fp32"], store=tmp_path, workers=1).cells
    assert essence(cell) == essence(cases.cell(cell.name))
    assert [job.socket.fileno() for job in left] == [-1]
