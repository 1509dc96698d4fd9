"""Runs that are killed, stopped, or share their store."""

import json
import signal
import sqlite3

import httpx
import psutil
import pytest

import opgap
from opgap.artifacts.report import STAGES
from opgap.artifacts.store import Store, Stored
from tests.flows.test_rerun import rerun
from tests.helpers import OPGAP, essence, is_alive, printed, running, wait_until, write_sweep

CELL = ["tests.models.cases:fractional_resize"], ["xnnpack-fp32"]
HANGING = (
    "import pathlib, time\ndef build():\n    pathlib.Path('started').touch()\n    time.sleep(600)\n"
)


def assert_intact(store):
    entries = [
        manifest.parent
        for manifest in store.glob("*/*/manifest.json")
        if manifest.parts[-3] != "drafts"
    ]
    assert all(Store.at(store).find(str(entry.relative_to(store)), Stored) for entry in entries)
    assert all(json.loads(file.read_text()) for file in store.glob("runs/**/*.json"))


def workers_of(process):
    """A worker is the child of a supervisor, which is the child of the fork server."""
    children = psutil.Process(process.pid).children
    return [
        worker
        for server in children()
        for supervisor in server.children()
        for worker in supervisor.children()
    ]


@pytest.mark.parametrize("stage", STAGES)
def test_a_sweep_killed_at_any_stage_resumes_to_the_same_result(server, cases, tmp_path, stage):
    store = tmp_path / "store"
    with running(OPGAP, "run", write_sweep(tmp_path, *CELL), "--store", store) as process:
        position = STAGES.index(stage)
        printed(process, f"{STAGES[position - 1]}: ran" if position else "Run .* of sweep")

        def has_worker():
            try:
                return workers_of(process)
            except psutil.NoSuchProcess:
                return False

        wait_until(has_worker, pause=0.002)
        process.send_signal(signal.SIGSTOP)
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: not any(map(is_alive, started)), seconds=20)
    assert_intact(store)
    killed = opgap.open_run(store=store)
    assert (killed.ok, killed.cells[0].verdict, killed.cells[0].stages[stage]) == (
        False,
        "not_run",
        "skipped",
    )
    (resumed,) = rerun(store).cells
    assert essence(resumed) == essence(cases.cell(resumed.name))
    assert list(resumed.stages.values())[:position] == ["cached"] * position
    assert (
        httpx.get(f"{server}/flow_runs/{killed.report.flow_run_id}").json()["state_type"]
        == "CRASHED"
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_stopping_a_run_leaves_no_worker_and_no_server(tmp_path, number):
    (tmp_path / "slow.py").write_text(HANGING)
    own_server = {"PREFECT_API_URL": None, "PREFECT_HOME": tmp_path / "home"}
    with running(OPGAP, "run", "--model", "slow.py:build", cwd=tmp_path, **own_server) as process:
        wait_until((tmp_path / "started").exists)
        with pytest.raises(opgap.ConfigError, match="still going"):
            rerun(tmp_path / ".opgap")
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.wait(60)
    assert len(started) == 4
    wait_until(lambda: not any(map(is_alive, started)), seconds=20)
    assert "Traceback" not in "".join(process.lines)
    if number == signal.SIGINT:
        assert (process.returncode, "opgap rerun" in process.lines[-1]) == (130, True)
        with sqlite3.connect(tmp_path / "home/prefect.db") as database:
            states = database.execute(
                "select state_type from task_run union select state_type from flow_run"
            )
            assert {state for (state,) in states} <= {"CRASHED", "FAILED"}


def test_two_runs_share_a_store_and_a_prefect_home(cases, tmp_path):
    command = OPGAP, "run", write_sweep(tmp_path, *CELL), "--store", tmp_path / "store"
    own_server = {"PREFECT_API_URL": None, "PREFECT_HOME": tmp_path / "home"}
    with running(*command, **own_server) as first, running(*command, **own_server) as second:
        assert (first.wait(300), second.wait(300)) == (1, 1)
    for process in (first, second):
        (cell,) = opgap.open_run(
            printed(process, r"Run (\S+): 1 gap")[1], store=tmp_path / "store"
        ).cells
        assert essence(cell) == essence(cases.cell(cell.name))
    assert_intact(tmp_path / "store")
