"""From a bad cell to a program that passes."""

import json
from pathlib import Path

import pytest
import yaml

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.cli.cures import write_cures
from opgap.cli.terminal import ERRORS
from tests.helpers import fix, opgap_command, query, run_in_prefect, shipped_bytes
from tests.models import cases as models
from tests.tasks.searches.fixing import own_script

MOVED = ["fractional_resize/xnnpack-fp32", "clamp_then_relu/xnnpack-fp32"]
REWRITTEN = "wrapped_index/portable-fp32"


@pytest.fixture(scope="module")
def fixed(cases, store):
    return fix(store, cases, *MOVED, REWRITTEN, by=run_in_prefect)


def test_a_delegates_fault_is_cured_by_moving_one_operator(fixed):
    for name, change in zip(MOVED, ["upsample_bilinear2d", "hardtanh"], strict=True):
        cell = fixed.cell(name)
        assert (cell.verdict, cell.cure.before.verdict) == ("pass", "gap")
        assert cell.cure.before.delegated - cell.operators.delegated == 1
        assert cell.cure.changes[0].startswith(f"Keep {change} in module 3")


def test_a_portable_kernels_fault_is_cured_by_a_rewrite_that_keeps_its_handle(fixed):
    cell = fixed.cell(REWRITTEN)
    assert (cell.verdict, cell.differs_from_stock) == ("pass", True)
    assert cell.operators.measured == cell.operators.total


def test_it_is_a_run_of_its_own_in_which_other_cells_stay_as_they_were(fixed, cases):
    assert (fixed.report.parent, fixed.report.is_fix) == (cases.id, True)
    assert [cell.name for cell in fixed.cells] == [cell.name for cell in cases.cells]
    left = fixed.cell("wrapped_index/xnnpack-fp32")
    assert (left.verdict, left.cure, set(left.stages.values())) == ("gap", None, {"cached"})


def test_in_prefect_it_is_neither_a_green_night_nor_a_version_of_one(server, fixed, cases):
    night, own = (
        {it["key"] for it in query(server, "artifacts", run.report.flow_run_id) if it["key"]}
        for run in (cases, fixed)
    )
    assert (len(own), night & own) == (len(night), set())
    (flow_run,) = query(server, "flow_runs", fixed.report.flow_run_id)
    assert flow_run["name"] == f"cases fix {fixed.id}"


def test_the_lines_give_the_same_program_in_a_users_script(fixed):
    for name in (MOVED[0], REWRITTEN):
        cell = fixed.cell(name)
        assert own_script(getattr(models, cell.model), cell) == shipped_bytes(cell)


def test_the_files_hold_the_program_and_a_target_that_passes_when_pasted(
    fixed, store, sweep, tmp_path
):
    write_cures(ERRORS, RunFolder.find(open_store(store), fixed.id), tmp_path)
    stem = tmp_path / "fractional_resize-xnnpack-fp32"
    stored = Path(fixed.cell(MOVED[0]).files.program)
    assert stem.with_suffix(".pte").read_bytes() == stored.read_bytes()
    sources = [f"tests.models.cases:{name.partition('/')[0]}" for name in MOVED]
    night = sweep(sources, yaml.safe_load(stem.with_suffix(".yaml").read_text()), name="cases")
    assert [(cell.verdict, cell.stages["lower"]) for cell in night.cells] == [
        ("pass", "cached")
    ] * 2
    assert fixed.id not in {change.baseline_run for change in night.report.changes}


def test_a_buffer_gets_its_initial_value_and_what_has_no_cure_says_so(sweep, store):
    names = "accumulator_from_five", "frozen_by_export", "failing_to_load"
    run = sweep([f"tests.models.shapes:{name}" for name in names], ["portable-fp32"])
    buffered, *hopeless = fix(store, run).cells
    assert (buffered.verdict, "initialize_buffers: true" in buffered.cure.sweep_lines) == (
        "pass",
        True,
    )
    assert [(cell.verdict, cell.cure.changes) for cell in hopeless] == [("gap", ()), ("error", ())]


@pytest.mark.system
def test_the_command_cures_crashes_and_prints_the_usual_report(crashes, store, tmp_path):
    done = opgap_command("fix", crashes.id, "--store", store, "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["parent"], {cell["verdict"] for cell in report["cells"]}) == (
        crashes.id,
        {"pass"},
    )
    assert "Keep prelu in module 1 (handle 2) on the CPU." in done.stderr
    assert len(list(tmp_path.glob("fix-*/*.pte"))) == 2
