import io
import json
import re
import shutil
import sqlite3

import pytest
from rich.console import Console

from opgap.artifacts.report.schema import Report
from opgap.cli.progress import progress_display
from opgap.cli.summary import print_summary
from tests.helpers import ROOT, free_port, opgap_command, run_in_prefect, write_sweep

NOISY = """\
import os
from tests.models.cases import wrapped_index
def build():
    print("noise from Python")
    os.write(1, b"noise from C++")
    return wrapped_index()
"""


@pytest.mark.system
def test_on_its_own_server_a_run_prints_strict_json_and_records_every_task(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    sweep = write_sweep(
        tmp_path, ["noisy.py:build", "tests.models.shapes:failing_to_load"], ["portable-fp32"]
    )
    result = opgap_command(
        "run", sweep, "--json", cwd=tmp_path, PREFECT_API_URL=None, PREFECT_HOME=tmp_path / "home"
    )
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.returncode, report["format"], report["parent"]) == (1, 1, None)
    assert [cell["verdict"] for cell in report["cells"]] == ["gap", "error"]
    assert report["cells"][0]["files"]["gaps"].startswith(str(tmp_path / ".opgap"))
    assert "[100%]" in result.stderr
    assert not re.search("Traceback|noise from|\x1b", result.stderr)
    with sqlite3.connect(tmp_path / "home/prefect.db") as database:
        states = database.execute("select state_type, count(*) from task_run group by 1").fetchall()
    assert states == [("COMPLETED", 6), ("FAILED", 1)]


def test_a_bad_sweep_is_refused_before_anything_starts(tmp_path):
    (tmp_path / "sweep.yaml").write_text("models: [a:b]\ntargets: [xnnpack-fp23]\n")
    result = opgap_command("run", "sweep.yaml", "--json", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "line 2: targets[0]: unknown target 'xnnpack-fp23'. Did you mean" in result.stderr
    assert not (tmp_path / ".opgap").exists()


def test_a_configured_server_that_is_down_is_named(tmp_path):
    url = f"http://127.0.0.1:{free_port()}/api"
    result = opgap_command("run", "demo", cwd=tmp_path, PREFECT_API_URL=url)
    assert result.returncode == 1
    assert f"{url} does not answer" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_terminal_gets_a_live_display_and_names_stay_text(server, store, tmp_path):
    name = "[bold]:smile:{x}"
    model = {"name": name, "source": "tests.models.shapes:tiny", "expect": "gap"}
    sweep = write_sweep(tmp_path, [model], ["portable-fp32"])
    console = Console(
        file=io.StringIO(), force_terminal=True, width=120, _environ={"TERM": "xterm"}
    )
    with progress_display(console) as display:
        report = run_in_prefect(store, display, sweep_file=str(sweep)).report
    print_summary(console, report, None)
    output = console.file.getvalue()
    assert "export (1/6)" in output
    assert f"{name}/portable-fp32" in output
    assert "Expected to be a gap, but it passes" in output
    assert report.failing_cells() == []


def test_an_expected_gap_does_not_excuse_an_error(cases):
    cell = cases.cell("wrapped_index/portable-fp32").model_dump()
    outcomes = [("gap", "gap"), ("error", "gap"), ("gap", "pass"), ("not_run", "pass")]
    cells = [{**cell, "verdict": verdict, "expected": expected} for verdict, expected in outcomes]
    report = Report.model_validate({**cases.report.model_dump(), "cells": cells})
    assert [cell.verdict for cell in report.failing_cells()] == ["error", "gap"]


def test_the_readme_shows_what_its_command_prints(server, tmp_path):
    blocks = r"```sh\nopgap (.*?)\n```\n\n```text\n(.*?)```"
    command, shown = re.search(blocks, (ROOT / "README.md").read_text(), re.DOTALL).groups()
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    result = opgap_command(*command.split(), cwd=examples, OPGAP_STORE=tmp_path / "store")
    assert result.returncode == 1, result.stderr

    def without_figures(text):
        return " ".join(re.sub(r"-?\d+\.\d dB", "dB", text).split())

    for paragraph in shown.split("\n\n"):
        assert without_figures(paragraph) in without_figures(result.stdout)


def test_the_demo_ends_as_it_expects(server, tmp_path):
    result = opgap_command("run", "configs/demo.yaml", OPGAP_STORE=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "upsample_bilinear2d" in result.stdout
