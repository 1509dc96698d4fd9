"""A pull request's gate: from a baseline file, in an empty store."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.helpers import OPGAP, ROOT, environment, opgap_command, rerun, run_plainly, shared_server

MODELS = """\
import torch
from torch import nn
from collections import OrderedDict
def net(name="body", outlier=0.0):
    body = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU())
    layers = {"stem": nn.Conv2d(3, 8, 3), name: body, "head": nn.Conv2d(8, 4, 1)}
    # A channel that nothing reads, and whose range the others have to share.
    layers["head"].weight.data[:, 0] = 0
    body[0].bias.data[0] += outlier
    return nn.Sequential(OrderedDict(layers)).eval(), torch.randn(1, 3, 12, 12)
def one():
    return net(%s)
def other():
    return net(%s)
"""
SWEEP = "models: [models.py:one, models.py:other]\ntargets: [xnnpack-int8]\nmin_sqnr_db: 5\n"
MOVED = "conv2d + relu in modules trunk.0, trunk.1 (handles 2, 3)"


def checkout(folder, one="", other=""):
    (folder / "models.py").write_text(MODELS % (one, other))
    (folder / "sweep.yaml").write_text(SWEEP)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The files of main, and of a branch on which one model is renamed and the other worse too."""
    files = []
    for edits in ((), ("'trunk'", "'trunk', 6.0")):
        folder = checkout(tmp_path_factory.mktemp("checkout"), *edits)
        run_plainly(folder / "store", sweep_file=str(folder / "sweep.yaml"))
        files.append(folder / "report.json")
        files[-1].write_text(opgap_command("show", "--json", "--store", folder / "store").stdout)
        shutil.rmtree(folder / "store")
    return files


def run_workflow(folder, baseline):
    """Each step's exit status and output."""
    page = (ROOT / "docs/pull-requests.md").read_text()
    steps = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["jobs"]["gate"]
    scripts = [it["run"] for it in steps["steps"] if it.get("run", "").startswith("opgap")]
    shared_server()
    shutil.copy(baseline, folder / "baseline.json")
    path = f"{Path(OPGAP).parent}:{os.environ['PATH']}"
    variables = environment(PATH=path, GITHUB_STEP_SUMMARY=folder / "summary.md")
    options = {"cwd": folder, "env": variables, "capture_output": True, "text": True}
    return [subprocess.run(["bash", "-e", "-c", script], **options) for script in scripts]


def failures(file):
    cases = ElementTree.parse(file).findall(".//testcase[failure]")
    return {case.get("classname"): case.find("failure").get("message") for case in cases}


@pytest.mark.system
def test_the_workflow_passes_an_unchanged_model_and_a_renamed_module(saved, tmp_path):
    gate, saving = run_workflow(checkout(tmp_path, other="'trunk'"), saved[0])
    assert (gate.returncode, saving.returncode) == (0, 0), gate.stderr + saving.stderr
    assert "other/xnnpack-int8: renamed: body -> trunk; within the margins: pass" in gate.stdout
    assert "one/xnnpack-int8:" not in gate.stdout
    assert "renamed: body -\\> trunk" in (tmp_path / "summary.md").read_text()
    assert failures(tmp_path / "results/junit.xml") == {}
    assert (tmp_path / "results/report.html").exists()


@pytest.mark.system
def test_the_workflow_fails_a_worse_model_and_names_its_operator_everywhere(saved, tmp_path):
    gate, saving = run_workflow(checkout(tmp_path, other="'trunk', 6.0"), saved[0])
    assert (gate.returncode, saving.returncode) == (1, 0), gate.stderr + saving.stderr
    ((model, message),) = failures(tmp_path / "results/junit.xml").items()
    assert model == "other"
    for told in (gate.stdout, message, (tmp_path / "summary.md").read_text().replace("\\", "")):
        assert re.search(r"worse: pass [\d.]+ dB -> pass [\d.]+ dB", told)
        assert f"{MOVED}: the noise in its output grew" in told
    (tmp_path / "baseline.json").unlink()
    again = rerun(tmp_path / ".opgap")
    assert (again.ok, [it.model for it in again.report.failing_changes()]) == (False, ["other"])


def test_diff_takes_two_files_and_fails_only_for_what_it_is_asked(saved, tmp_path):
    def diff(*options):
        return opgap_command("diff", *saved, *options, cwd=tmp_path)

    plain = diff()
    assert (plain.returncode, diff("--fail-on", "larger,less-delegated").returncode) == (0, 0)
    assert ("added" in plain.stdout, "a new operator" in plain.stdout) == (False, False)
    gated = diff("--fail-on", "Worse", "--json", "--junit", "j.xml", "--summary", "out/s.md")
    renamed, worse = json.loads(gated.stdout)["changes"]
    assert (gated.returncode, renamed["kinds"], worse["kinds"]) == (1, [], ["worse"])
    assert renamed["renamed"] == worse["renamed"] == [["body", "trunk"]]
    assert MOVED in failures(tmp_path / "j.xml")["other"]
    assert "1 of 2 cell(s) fail" in (tmp_path / "out/s.md").read_text()
    assert not (tmp_path / ".opgap").exists()


def test_a_baseline_is_small_and_is_read_as_powershell_saves_it(saved, tmp_path):
    assert saved[0].stat().st_size < 15_000
    (tmp_path / "Base line.JSON").write_text(saved[0].read_text(), "utf-16", newline="\r\n")
    done = opgap_command("diff", "Base line.JSON", saved[0], "--fail-on", "worse", cwd=tmp_path)
    assert (done.returncode, "2 cell(s) did not change" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--baseline missing.json", "does not exist"),
        ("--baseline empty.json", "is empty"),
        ("--baseline sweep.yaml", "is no report"),
        ("--baseline later.json", "Upgrade opgap"),
        ("--baseline base.json --target xnnpack-fp32", "none of these cells"),
        ("--fail-on worse,slowr", "Did you mean 'slower'"),
        ("--summary .", "cannot write"),
    ],
)
def test_a_gate_that_could_not_judge_is_refused_before_anything_runs(
    saved, tmp_path, options, said
):
    shutil.copy(saved[0], checkout(tmp_path) / "base.json")
    (tmp_path / "empty.json").touch()
    (tmp_path / "later.json").write_text('{"format": 99}')
    done = opgap_command("run", "sweep.yaml", *options.split(), cwd=tmp_path)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
