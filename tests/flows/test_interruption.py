"""Runs that are killed, stopped, or share their store."""

import json
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

import opgap
from opgap.artifacts.report.schema import STAGES
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.opening import open_store
from tests.helpers import (
    OPGAP,
    essence,
    is_alive,
    post,
    printed,
    rerun,
    run_in_prefect,
    running,
    wait_until,
    write_sweep,
)

CELL = ["tests.models.cases:fractional_resize"], ["xnnpack-fp32"]
HANGING = """\
import pathlib, time
def build():
    pathlib.Path(__file__).with_name("started").touch()
    time.sleep(600)
"""


def assert_intact(store):
    entries = [
        manifest.parent
        for manifest in store.glob("*/*/manifest.json")
        if manifest.parts[-3] != "drafts"
    ]
    assert all(open_store(store).find(str(entry.relative_to(store)), Stored) for entry in entries)
    assert all(json.loads(file.read_text()) for file in store.glob("runs/**/*.json"))


@pytest.fixture(scope="module")
def killed_stores(server, tmp_path_factory):
    """For each stage, the store of a run that was killed in it, and the processes that it had."""

    def kill(stage, folder):
        arguments = stage, "run", write_sweep(folder, *CELL), "--store", folder / "store"
        with running(sys.executable, "-m", "tests.flows.killed_at", *arguments) as process:
            assert process.wait(300) == -signal.SIGKILL
        return folder / "store", json.loads(process.lines[-1])

    with ThreadPoolExecutor(2) as threads:
        return dict(
            zip(
                STAGES,
                threads.map(kill, STAGES, [tmp_path_factory.mktemp(stage) for stage in STAGES]),
                strict=True,
            )
        )


@pytest.mark.system
@pytest.mark.parametrize("stage", STAGES)
def test_a_sweep_killed_at_any_stage_resumes_to_the_same_result(
    server, cases, killed_stores, stage
):
    (store, pids), position = killed_stores[stage], STAGES.index(stage)
    wait_until(
        lambda: (
            not any(process.pid in pids and is_alive(process) for process in psutil.process_iter())
        ),
        seconds=20,
    )
    assert_intact(store)
    killed = opgap.open_run(store=store)
    assert (killed.ok, killed.cells[0].verdict, killed.cells[0].stages[stage]) == (
        False,
        "not_run",
        "skipped",
    )
    (resumed,) = rerun(store, by=run_in_prefect).cells
    assert essence(resumed) == essence(cases.cell(resumed.name))
    assert list(resumed.stages.values())[:position] == ["cached"] * position
    assert (
        httpx.get(f"{server}/flow_runs/{killed.report.flow_run_id}").json()["state_type"]
        == "CRASHED"
    )


@pytest.mark.system
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda it: it.name
)
def test_stopping_a_run_leaves_no_worker_and_no_server(tmp_path, number):
    (tmp_path / "slow.py").write_text(HANGING)
    own_server = {"PREFECT_API_URL": None, "PREFECT_HOME": tmp_path / "home"}
    with running(OPGAP, "run", "--model", "slow.py:build", cwd=tmp_path, **own_server) as process:
        wait_until((tmp_path / "started").exists)
        with pytest.raises(opgap.ConfigError, match="still going"):
            rerun(tmp_path / ".opgap")
        started = psutil.Process(process.pid).children(recursive=True)
        # systemd sends it to every process of a service.
        for each in [process, *started * (number == signal.SIGTERM)]:
            each.send_signal(number)
        process.wait(60)
    assert len(started) == 4
    wait_until(lambda: not any(map(is_alive, started)), seconds=20)
    assert "Traceback" not in "".join(process.lines)
    if number != signal.SIGKILL:
        assert (process.returncode, "opgap rerun" in process.lines[-1]) == (128 + number, True)
        with sqlite3.connect(tmp_path / "home/prefect.db") as database:
            states = database.execute(
                "select state_type from task_run union select state_type from flow_run"
            )
            assert {state for (state,) in states} <= {"CANCELLED", "CRASHED", "FAILED"}


def test_cancelling_in_prefect_stops_a_run_that_was_started_by_hand(server, tmp_path):
    (tmp_path / "slow.py").write_text(HANGING)
    file, store = write_sweep(tmp_path, ["slow.py:build"], ["portable-fp32"]), tmp_path / "store"

    def cancel():
        wait_until((tmp_path / "started").exists)
        address = f"{server}/flow_runs/{opgap.open_run(store=store).report.flow_run_id}"
        post(f"{address}/set_state", json={"state": {"type": "CANCELLING"}})
        return address

    with ThreadPoolExecutor(1) as beside:
        cancelling = beside.submit(cancel)
        with pytest.raises(opgap.OpgapError, match="To finish it: opgap rerun"):
            opgap.run_sweep(file, store=store)
    assert httpx.get(cancelling.result()).json()["state_type"] == "CANCELLED"
    assert opgap.open_run(store=store).cells[0].verdict == "not_run"
    (tmp_path / "slow.py").write_text("from tests.models.shapes import tiny as build")
    assert rerun(store).ok


@pytest.mark.system
def test_two_runs_share_a_store_and_a_prefect_home_and_one_loses_its_server(cases, tmp_path):
    command = OPGAP, "run", write_sweep(tmp_path, *CELL), "--store", tmp_path / "store"
    own_server = {"PREFECT_API_URL": None, "PREFECT_HOME": tmp_path / "home"}
    with running(*command, **own_server) as first, running(*command, **own_server) as second:
        printed(first, "export: ran")
        children = psutil.Process(first.pid).children()
        next(it for it in children if "server_process" in " ".join(it.cmdline())).kill()
        assert (first.wait(300), second.wait(300)) == (1, 1)
    for process in (first, second):
        (cell,) = opgap.open_run(
            printed(process, r"Run (\S+): 1 gap")[1], store=tmp_path / "store"
        ).cells
        assert essence(cell) == essence(cases.cell(cell.name))
    assert_intact(tmp_path / "store")
