"""A backend from a package of its own, through the command line."""

import json
from importlib import metadata

import pytest

from opgap.configs.backends import ENTRY_POINTS, entry_points
from opgap.configs.errors import ConfigError
from opgap.configs.loading import Request
from tests.helpers import opgap_command, write_sweep

CELL = "fractional_resize/perop-fp32"


@pytest.fixture(scope="module")
def installed(server, plugin_folder, tmp_path_factory):
    """A project with a run on that backend, and a way to run commands with or without it."""
    folder = tmp_path_factory.mktemp("project")
    targets = [{"backend": "perop", "fast_bf16": False}, "perop-bf16"]
    write_sweep(folder, ["tests.models.cases:fractional_resize"], targets, search_s=600)

    def command(*words, is_installed=True):
        return opgap_command(*words, cwd=folder, PYTHONPATH=plugin_folder if is_installed else None)

    return command, json.loads(command("run", "sweep.yaml", "--json").stdout), folder


def test_run_blames_it_under_its_own_title_and_limits(installed):
    full, narrow = installed[1]["cells"]
    assert (full["verdict"], full["partitions"], full["options"]["fast_bf16"]) == ("gap", 5, False)
    assert full["culprits"][0]["finding"].startswith("XNNPACK, one operator at a time, disagrees")
    assert (narrow["limit_db"], narrow["inputs"]["calibrated_on_test_samples"]) == (25, False)


def test_its_run_shows_the_same_after_it_is_uninstalled_and_cannot_run_again(installed):
    command, report, _ = installed
    assert json.loads(command("show", report["run"], "--json", is_installed=False).stdout) == report
    for words in (("show", report["run"], CELL), ("diff",), ("gc", "--dry-run")):
        assert command(*words, is_installed=False).returncode == 0
    again = command("rerun", report["run"], "--cell", CELL, "--json", is_installed=False)
    cell = json.loads(again.stdout)["cells"][0]
    assert (cell["verdict"], "backend 'perop'" in cell["not_run_reason"]) == ("not_run", True)
    shown = command("show", "--json").stdout
    assert json.loads(shown)["cells"][0]["options"] == report["cells"][0]["options"]


@pytest.mark.system
def test_doctor_fix_and_repro_use_it(installed):
    command, report, folder = installed
    found = {it["backend"]: it for it in json.loads(command("doctor", "--json").stdout)["backends"]}
    assert (found["perop"]["can_execute"], found["perop"]["targets"]) == (
        True,
        ["perop-fp32", "perop-bf16"],
    )
    fixed = json.loads(command("fix", report["run"], "--cell", CELL, "--json").stdout)["cells"][0]
    assert (fixed["verdict"], "per_op_mode=True" in fixed["cure"]["script_lines"]) == ("pass", True)
    assert command("repro", report["run"], CELL, "--output", "out").stdout.startswith("Confirmed")
    script = (folder / "out/repro.py").read_text()
    assert ("per_op_mode=True" in script, "opgap" in script) == (True, False)


def test_one_that_does_not_load_is_named_and_stops_no_other(monkeypatch):
    broken = metadata.EntryPoint("broken", "no_such_package:Target", ENTRY_POINTS)
    monkeypatch.setitem(entry_points(), "broken", broken)
    assert Request(models=["a:b"], targets=["portable-fp32"]).load().cells()
    with pytest.raises(ConfigError, match=r"'broken' does not load.*no_such_package"):
        Request(models=["a:b"], targets=["broken-fp32"]).load()
