"""A gate fails for what it could not judge, run after run, until the user accepts that."""

import json
from xml.etree import ElementTree

import pytest

from opgap.artifacts.report.change_wording import gate_text
from tests.cli.test_gc import gc
from tests.helpers import opgap_command, rerun, run_plainly, write_sweep

MODELS = """\
import torch
def one():
    return torch.nn.Linear(4, 4).eval(), torch.zeros(1, 4)
def other():
    return torch.nn.Linear(4, %d).eval(), torch.randn(1, 4)
"""
CPU = {"name": "cpu", "backend": "portable"}
NO_DEVICE = {"name": "cpu", "backend": "coreml"}


@pytest.fixture
def run(tmp_path):
    def run(models=("one", "other"), target=CPU, width=4, only=(), **fields):
        (tmp_path / "models.py").write_text(MODELS % width)
        fields = {"fail_on": ["worse", "larger"], "taps": "failing", **fields}
        file = write_sweep(tmp_path, [f"models.py:{it}" for it in models], [target], **fields)
        store = tmp_path / ".opgap"
        if only:
            return opgap_command("run", file, *only, cwd=tmp_path)
        return run_plainly(store, sweep_file=str(file))

    return run


def test_with_no_baseline_it_fails_until_one_is_named(run):
    first, second = run(["one"]), run(["one"])
    assert (first.ok, second.ok, first.cells[0].verdict) == (False, False, "pass")
    assert f"give the next one '--baseline {first.id}'" in gate_text(first.report)
    assert (run(["one"], baseline=first.id).ok, run(["one"]).ok) == (True, True)


def test_a_failed_run_does_not_become_the_baseline_of_its_retry(run, tmp_path):
    good = run(["other"], fail_on=[])
    tries = [run(["other"], width=400), run(["other"], width=400, baseline="latest")]
    tries.append(rerun(tmp_path / ".opgap"))
    gc(tmp_path / ".opgap", "--older-than", "0d")
    for tried in (*tries, run(["other"], width=400)):
        (change,) = tried.report.failing_changes()
        assert (tried.ok, change.kinds, change.baseline_run) == (False, ("larger",), good.id)
    assert run(["other"]).ok


def test_a_cell_that_vanished_fails_it_everywhere_and_a_new_one_does_not(run, tmp_path):
    run(["one"], fail_on=[])
    more = run()
    assert (more.ok, "no result for other/cpu" in gate_text(more.report)) == (True, True)
    fewer, again = run(["one"]), run(["one"])
    assert [(it.ok, it.report.gate_failures) for it in (fewer, again)] == [
        (False, {"other/cpu"})
    ] * 2
    options = "--fail-on", "worse", "--json", "--junit", "j.xml", "--summary", "s.md"
    done = opgap_command("diff", more.id, fewer.id, *options, cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["unjudged"][0]["model"]) == (1, "other")
    (case,) = ElementTree.parse(tmp_path / "j.xml").findall(".//testcase[error]")
    summary = (tmp_path / "s.md").read_text()
    assert (case.get("classname"), "could not judge other/cpu" in summary) == ("other", True)
    assert "opgap added 3 seeded random" in summary
    assert (run(["one"], baseline=fewer.id).ok, run(["one"]).ok) == (True, True)


@pytest.mark.system
def test_a_run_of_some_cells_misses_none_of_the_others(run, tmp_path):
    whole = run(fail_on=[])
    done = run(only=["--model", "one"])
    assert (done.returncode, "holds" in done.stdout) == (0, True), done.stdout + done.stderr
    assert opgap_command("diff", whole.id, "--fail-on", "worse", cwd=tmp_path).returncode == 0
    assert run(["one"]).report.gate_failures == {"other/cpu"}


@pytest.mark.system
def test_a_cell_that_no_longer_runs_fails_it_and_so_does_a_run_that_judged_nothing(run):
    run(["one"], fail_on=[])
    lost = run(["one"], NO_DEVICE)
    assert (lost.ok, "now it is not_run" in gate_text(lost.report)) == (False, True)
    done = run(["one"], NO_DEVICE, only=["--model", "one"], fail_on=[])
    assert (done.returncode, "nothing was judged" in done.stdout) == (1, True)
