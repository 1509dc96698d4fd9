"""What a rerun repeats, and what Prefect retries by itself."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

import opgap
from tests import helpers
from tests.helpers import opgap_command, plug_in, query, write_sweep
from tests.planting import PlantedTarget

rerun = partial(helpers.rerun, by=helpers.run_in_prefect)
TINY = "from tests.models.shapes import tiny as build\n"
FLAKY = """\
from pathlib import Path
from tests.models.shapes import tiny
def attempt(name, error):
    with Path(__file__).with_name(name).open("a+") as tries:
        tries.write("x")
        if tries.tell() == 1:
            raise error
    return tiny()
def dropped():
    return attempt("dropped", ConnectionResetError("the hub hung up"))
def wrong():
    return attempt("wrong", ValueError("no such layer"))
"""


def task_names(server, run):
    return sorted(task["name"] for task in query(server, "task_runs", run.report.flow_run_id))


@pytest.fixture(scope="module")
def unplugged(server, tmp_path_factory):
    """A run in which one of two cells failed at execute. Its model's code is gone since."""
    folder = tmp_path_factory.mktemp("unplugged")
    (folder / "model.py").write_text(TINY)
    (folder / "flag").touch()
    board = {"name": "board", "backend": "planted", "unplugged_while": str(folder / "flag")}
    with pytest.MonkeyPatch.context() as patch:
        plug_in(patch, "planted", PlantedTarget)
        run = opgap.run_sweep(
            write_sweep(folder, ["model.py:build"], ["portable-fp32", board]),
            store=folder / "store",
        )
        assert [cell.error and cell.error.stage for cell in run.cells] == [None, "execute"]
        (folder / "flag").unlink()
        (folder / "model.py").unlink()
        yield folder / "store", run


def test_only_the_failed_cells_execute_and_gap_stages_run(server, unplugged):
    store, parent = unplugged
    run = rerun(store, parent.id)
    assert task_names(server, run) == ["build/board execute", "build/board gap"]
    assert [list(cell.stages.values()) for cell in run.cells] == [
        ["cached"] * 6,
        ["cached"] * 4 + ["ran"] * 2,
    ]
    assert (run.report.parent, run.ok) == (parent.id, True)
    assert [change.kinds for change in run.report.changes] == [(), ("fixed",)]
    assert opgap.open_run(parent.id, store=store).report == parent.report


def test_filters_force_more_and_nothing_forced_comes_from_the_store(server, unplugged):
    store, parent = unplugged
    run = rerun(store, parent.id, from_stage="lower", targets=["portable-fp32"])
    assert [list(cell.stages.values()).count("ran") for cell in run.cells] == [3, 2]
    run = rerun(store, cells=["build/board"])
    assert task_names(server, run) == ["build/board execute", "build/board gap"]
    assert task_names(server, rerun(store)) == []
    with pytest.raises(opgap.ConfigError, match="Did you mean 'board'"):
        rerun(store, targets=["bord"])


def test_what_the_store_has_lost_is_built_again(server, unplugged):
    store, parent = unplugged
    shutil.rmtree(Path(parent.cell("build/board").files.program).parent)
    run = rerun(store, parent.id)
    assert task_names(server, run) == [
        f"build/board {stage}" for stage in ("execute", "gap", "lower")
    ]


def test_a_passing_fault_is_retried_and_a_deterministic_one_waits_for_a_rerun(server, tmp_path):
    (tmp_path / "flaky.py").write_text(FLAKY)
    file = write_sweep(tmp_path, ["flaky.py:dropped", "flaky.py:wrong"], ["portable-fp32"])
    run = opgap.run_sweep(file, store=tmp_path / ".opgap")
    assert [cell.verdict for cell in run.cells] == ["pass", "error"]
    assert [(tmp_path / name).read_text() for name in ("dropped", "wrong")] == ["xx", "x"]
    # What the sweep file now says about a failed model is used.
    write_sweep(
        tmp_path,
        ["flaky.py:dropped", {"name": "wrong", "source": "tests.models.shapes:tiny"}],
        ["portable-fp32"],
    )
    result = opgap_command("rerun", "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["parent"]) == (0, run.id)
    assert [(tmp_path / name).read_text() for name in ("dropped", "wrong")] == ["xx", "x"]


def test_a_log_is_found_after_its_store_has_moved(crashes, store, tmp_path):
    shutil.copytree(store / "runs" / crashes.id, tmp_path / "runs" / crashes.id)
    log = Path(opgap.open_run(store=tmp_path).cells[0].error.log)
    assert (log.is_relative_to(tmp_path), log.is_file()) == (True, True)
