"""What a run says about the ones before it."""

import json
import re
import shutil
from functools import partial
from xml.etree import ElementTree

import httpx
import pytest
import xmlschema

import opgap
from opgap.artifacts.pages.junit import write_junit
from opgap.artifacts.report.change_wording import no_changes_text
from opgap.artifacts.report.metrics import MetricReport
from opgap.artifacts.report.schema import Unjudged
from opgap.artifacts.store.opening import open_store
from opgap.flows.starting import Launch
from tests.helpers import ROOT, opgap_command, query, rerun, run_in_prefect
from tests.models.edited import HOSTILE_NAME, model_code


def test_an_edit_that_brings_in_a_fault_is_new_and_its_operator_is_named(nights):
    healthy, broken, fixed = nights.runs
    assert healthy.report.changes == ()
    (change,) = broken.report.changes
    assert (change.kinds[0], change.baseline_run) == ("newly_failing", healthy.id)
    (moved,) = change.operators
    assert (moved.ops, moved.modules) == (("aten.upsample_bilinear2d.vec",), ("1",))
    assert "a new operator" in moved.what
    assert change.differences == ("graph (1 operator(s) added, 0 removed)",)
    (change,) = fixed.report.changes
    assert change.kinds == ("fixed",)
    assert re.fullmatch(
        r"the culprit was removed; its own error was 1\d\.\d dB", change.operators[0].what
    )


def test_a_new_error_names_the_operator_that_came_with_it_against_a_pinned_run(nights, tmp_path):
    shutil.copytree(nights.store, tmp_path / "store")
    (nights.folder / "model.py").write_text(
        model_code("nn.Flatten(2), nn.PReLU(4), nn.Unflatten(2, (9, 9)),")
    )
    again = partial(run_in_prefect, tmp_path / "store", sweep_file=str(nights.file))
    report = again(baseline=nights.runs[0].id[-6:], junit=str(tmp_path / "out/a.xml")).report
    (change,) = report.changes
    assert (report.cells[0].verdict, change.baseline_run) == ("error", nights.runs[0].id)
    assert change.operators[0].ops == ("aten.prelu.default",)
    assert ElementTree.parse(tmp_path / "out/a.xml").getroot().get("errors") == "1"
    with pytest.raises(opgap.ConfigError, match="baseline"):
        again(baseline="gone")


def test_a_cell_without_a_baseline_is_not_said_to_be_unchanged(nights):
    healthy, _, report = (it.report for it in nights.runs)
    (cell,) = report.cells
    assert no_changes_text(healthy) == "There is no earlier run to compare with."
    assert no_changes_text(report) == f"No change since run {nights.runs[1].id}."
    grown = report.model_copy(update={"cells": (cell, cell.model_copy(update={"model": "new"}))})
    assert no_changes_text(grown).startswith("There is no earlier result for new/xnnpack-fp32.")


def test_diff_compares_any_two_runs_or_targets(nights, cases, store):
    first, second, _ = (run.id for run in nights.runs)
    assert "fixed: gap" in opgap_command("diff", "--store", nights.store).stdout
    assert "newly failing" in opgap_command("diff", first, second, "--store", nights.store).stdout
    assert (
        opgap_command("diff", first, "--store", nights.store).stdout
        == "1 cell(s) did not change.\n"
    )
    result = opgap_command(
        "diff", f"{cases.id}/portable-fp32", f"{cases.id}/xnnpack-fp32", "--json", "--store", store
    )
    failing = [
        change
        for change in json.loads(result.stdout)["changes"]
        if "newly_failing" in change["kinds"]
    ]
    assert [change["model"] for change in failing] == ["fractional_resize", "clamp_then_relu"]
    assert failing[0]["operators"][0]["handles"] == [4]
    result = opgap_command("diff", "xnpack-fp32", "--store", nights.store)
    assert (result.returncode, "Did you mean 'xnnpack-fp32'" in result.stderr) == (2, True)


def test_prefect_has_the_matrix_the_culprit_the_progress_and_each_cells_history(server, nights):
    broken = nights.runs[1].report.flow_run_id
    artifacts = {
        (found["key"] or "progress").rpartition("-")[0]: found
        for found in query(server, "artifacts", broken)
    }
    assert artifacts[""]["data"] == 100
    assert "newly failing" in artifacts["nights-matrix"]["data"]
    cell = artifacts["nights-script-x-xnnpack-fp32"]
    assert "upsample_bilinear2d in module 1" in cell["data"]
    assert re.search(r"Fails since .*The last 2 of 2 night", cell["data"], re.DOTALL)
    assert "history.html" in artifacts["nights-history"]["data"]
    versions = httpx.post(
        f"{server}/artifacts/count", json={"artifacts": {"key": {"any_": [cell["key"]]}}}
    )
    assert versions.json() >= 3
    assert (
        "(new): upsample_bilinear2d"
        in httpx.get(f"{server}/flow_runs/{broken}").json()["state"]["message"]
    )
    assert any("export: peak memory" in log["message"] for log in query(server, "logs", broken))


def test_junit_has_a_case_per_cell_and_excuses_only_what_is_expected(nights, tmp_path):
    report = nights.runs[1].report
    (gap,) = report.cells
    cells = (
        gap,
        gap.model_copy(update={"target": "known\x00", "expected": "gap"}),
        nights.runs[0].cells[0].model_copy(update={"target": "fine"}),
    )
    report = report.model_copy(update={"cells": cells, "changes": ()})
    write_junit(tmp_path / "a.xml", report, report.failing_cells())
    found = ElementTree.parse(tmp_path / "a.xml").findall(".//testcase")
    assert [[child.tag for child in case] for case in found] == [["failure"], ["skipped"], []]
    assert (found[0].get("classname"), "upsample" in found[0][0].text) == (HOSTILE_NAME, True)


@pytest.mark.system
def test_junit_meets_the_junit_10_schema(nights, tmp_path):
    report = nights.runs[1].report
    (gap,) = report.cells
    metric = MetricReport(
        name="accuracy", reference=0.9, device=0.8, holds=False, samples=20, lower_is_better=False
    )
    others = {"expected": "gap"}, {"metrics": (metric,)}, {"verdict": "not_run"}
    cells = (gap.model_copy(update={"target": str(at), **it}) for at, it in enumerate(others))
    lost = Unjudged(model="gone", target="xnnpack-fp32", reason="this run lacks it")
    report = report.model_copy(update={"cells": (gap, *cells), "unjudged": (lost,)})
    write_junit(tmp_path / "a.xml", report, report.failing_cells())
    xmlschema.validate(tmp_path / "a.xml", ROOT / ".venv/junit-10.xsd")
    first = ElementTree.parse(tmp_path / "a.xml").find("testsuite/properties/property")
    assert first.attrib == {"name": f"{HOSTILE_NAME}/1:accuracy", "value": "0.8"}


def test_a_rerun_says_which_edits_it_leaves_out(nights, tmp_path):
    store, text = shutil.copytree(nights.store, tmp_path / "store"), nights.file.read_text()
    rerun = Launch(rerun="latest")
    assert rerun.start(open_store(store)).warning is None
    try:
        ruled = "- {backend: xnnpack, rules: {min_operators: 2}}"
        nights.file.write_text(text.replace("- xnnpack-fp32", ruled))
        assert "has changed in xnnpack-fp32" in rerun.start(open_store(store)).warning
    finally:
        nights.file.write_text(text)


def test_neither_a_night_of_errors_nor_a_rerun_hides_that_a_gap_is_new(nights, tmp_path):
    store = shutil.copytree(nights.store, tmp_path / "store")
    (store / "runs" / nights.runs[2].id / "cells/0.json").write_text("{damaged")
    shutil.rmtree(store / "runs" / nights.runs[1].id)
    for layer in ("typo,", 'nn.Upsample(scale_factor=1.7, mode="bilinear"),'):
        (nights.folder / "model.py").write_text(model_code(layer))
        run = opgap.run_sweep(nights.file, store=store)
    for report in (run.report, rerun(store).report):
        (change,) = report.changes
        assert (change.kinds[0], change.baseline_run) == ("newly_failing", nights.runs[0].id)
        assert change.operators[0].ops == ("aten.upsample_bilinear2d.vec",)
