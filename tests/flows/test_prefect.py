"""What the Prefect server knows of a sweep."""

import asyncio
import socket
from datetime import datetime
from types import SimpleNamespace

import httpx
from prefect.events import clients
from prefect.settings import PREFECT_API_URL, temporary_settings

from opgap.artifacts.report.schema import STAGES
from opgap.flows.commands.deployments import manual_deployment
from opgap.flows.prefect import guards, recording, runner
from tests.helpers import query


def test_each_stage_is_a_task_run_with_a_readable_name_and_a_final_state(server, precisions):
    task_runs = query(server, "task_runs", precisions.report.flow_run_id)
    expected = ["healthy export", "healthy handles"]
    expected += [f"{cell.name} {stage}" for cell in precisions.cells for stage in STAGES[2:]]
    assert sorted(task_run["name"] for task_run in task_runs) == sorted(expected)
    assert {task_run["state_type"] for task_run in task_runs} == {"COMPLETED"}


def test_each_task_run_names_the_one_before_it(server, precisions):
    task_runs = {
        run["id"]: run for run in query(server, "task_runs", precisions.report.flow_run_id)
    }
    before = {
        run["name"]: [task_runs[link["id"]]["name"] for link in run["task_inputs"]["work"]]
        for run in task_runs.values()
    }
    assert before["healthy/xnnpack-int8 partition"] == ["healthy handles"]
    assert before["healthy/xnnpack-int8 gap"] == ["healthy/xnnpack-int8 execute"]


def test_cells_overlap_and_a_failed_stage_fails_its_task_run_and_the_flow(server, sweep):
    models = ["tests.models.shapes:failing_to_load", "tests.models.shapes:tiny"]
    flow_run_id = sweep(models, ["portable-fp32"], workers=2, in_prefect=True).report.flow_run_id
    task_runs = {run["name"]: run for run in query(server, "task_runs", flow_run_id)}
    failed = task_runs.pop("failing_to_load export")
    assert (failed["state_type"], len(task_runs)) == ("FAILED", 6)
    assert "weights.ckpt" in failed["state"]["message"]
    started = datetime.fromisoformat(task_runs["tiny export"]["start_time"])
    assert started < datetime.fromisoformat(failed["end_time"])
    state = httpx.get(f"{server}/flow_runs/{flow_run_id}").json()["state"]
    assert state["type"] == "FAILED"
    assert "failing_to_load/portable-fp32" in state["message"]


def test_every_machines_runs_by_hand_share_one_deployment(monkeypatch):
    first = manual_deployment().name
    monkeypatch.setattr(socket, "gethostname", lambda: "another-runner")
    assert manual_deployment().name == first


def test_a_server_elsewhere_is_asked_seldom(monkeypatch):
    pauses, answers = [], iter([False, True] * 2)
    monkeypatch.setattr(recording, "time", SimpleNamespace(sleep=pauses.append, monotonic=float))
    for host in ("127.0.0.1:4200", "prefect.example.com"):
        with temporary_settings({PREFECT_API_URL: f"https://{host}/api"}):
            assert recording._poll(answers.__next__, 60)
    assert pauses == [0.1, 2.0]


def test_another_machines_run_is_retried_only_where_its_results_are(tmp_path):
    name, places = "adhoc 20250301-020000-00abcd", {"folder": str(tmp_path), "store": str(tmp_path)}
    run = SimpleNamespace(name=name, parameters=places, tags=["host:another-runner"])
    assert not runner._is_from_here(run)
    (tmp_path / "runs" / name.split()[1]).mkdir(parents=True)
    assert runner._is_from_here(run)


def test_a_server_that_stops_ends_its_subscriptions_and_lets_events_come_in():
    subscribing, sending = (
        address("http://127.0.0.1/api")
        for address in (
            clients.events_out_socket_from_api_url,
            clients.events_in_socket_from_api_url,
        )
    )

    async def stop():
        is_stopping, may_end, finished = asyncio.Event(), asyncio.Event(), []

        async def app(scope, receive, send):
            await may_end.wait()
            finished.append(scope["path"])

        guarded = guards.ending_subscriptions(app, is_stopping)
        scopes = ({"type": "websocket", "path": it} for it in (subscribing, sending))
        subscription, sender = (asyncio.create_task(guarded(it, None, None)) for it in scopes)
        assert not (await asyncio.wait([subscription, sender], timeout=0.01))[0]
        is_stopping.set()
        await asyncio.wait_for(subscription, 60)
        may_end.set()
        await sender
        return finished

    assert asyncio.run(stop()) == [sending]
