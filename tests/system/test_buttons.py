"""Prefect's buttons, pressed in headless Chromium, on the server of `opgap ui`."""

import contextlib
import queue
import re
import signal
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

import opgap
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from tests.flows.test_schedule import ended
from tests.helpers import (
    OPGAP,
    ROOT,
    free_port,
    opgap_command,
    post,
    printed,
    query,
    running,
    wait_until,
    write_sweep,
)
from tests.system.browsing import open_page, press

pytestmark = pytest.mark.system
WAITING = """\
import pathlib, time
from tests.models.shapes import tiny
def build():
    pathlib.Path(__file__).with_name("started").touch()
    while not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.05)
    return tiny()
"""
RESIZE = ["tests.models.cases:fractional_resize"]


@contextlib.contextmanager
def a_webhook():
    received = queue.SimpleQueue()

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{hook.server_port}/", received
        hook.shutdown()


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    """With the notification of the docs. With `own`, a command starts another server beside it."""
    folder = tmp_path_factory.mktemp("buttons")
    reports = f"http://127.0.0.1:{free_port()}"
    own = {"PREFECT_API_URL": None, "PREFECT_HOME": folder / "home", "OPGAP_REPORT_URL": reports}
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/nightly.md").read_text(), re.DOTALL)[1]
    with (
        a_webhook() as (hook, notes),
        running(OPGAP, "ui", "--port", 0, cwd=folder, **own) as process,
        open_page() as page,
    ):
        url = printed(process, r"UI: (\S+)")[1]
        shared = own | {"PREFECT_API_URL": f"{url}/api"}
        script = re.sub(r'"https://[^"]*"', f'"{hook}"', script)
        created = opgap_command("-c", script, command=sys.executable, **shared)
        assert created.returncode == 0, created.stderr
        yield SimpleNamespace(**locals(), api=f"{url}/api")
    assert "Traceback" not in "".join(process.lines), "".join(process.lines)


@pytest.fixture(autouse=True)
def no_earlier_notes(ui):
    while not ui.notes.empty():
        ui.notes.get()


def latest(folder):
    return opgap.open_run(store=folder / ".opgap").report


def finished(ui, folder, *arguments, **settings):
    with running(OPGAP, *arguments, cwd=folder, **(settings or ui.shared)) as process:
        process.wait(300)
    return latest(folder)


@contextlib.contextmanager
def a_going_run(ui, folder):
    (folder / "slow.py").write_text(WAITING)
    write_sweep(folder, ["slow.py:build"], ["portable-fp32"])
    with running(OPGAP, "run", "sweep.yaml", cwd=folder, **ui.shared) as process:
        wait_until((folder / "started").exists)
        yield process, latest(folder)
    assert "Traceback" not in "".join(process.lines), "".join(process.lines)


def test_pause_stops_a_sweep_and_resume_finishes_that_one(ui, tmp_path):
    with a_going_run(ui, tmp_path) as (process, first):
        press(ui.page, ui.url, first.flow_run_id, "Pause")
        assert process.wait(60) == 1
    assert "paused in Prefect" in "".join(process.lines)
    (tmp_path / "go").touch()
    press(ui.page, ui.url, first.flow_run_id, "Resume")
    assert ended(ui.api, first.flow_run_id)["state_type"] == "COMPLETED"
    runs = RunFolder.all(open_store(tmp_path / ".opgap"))
    assert [(it.header().parent, it.is_finished()) for it in runs] == [
        (None, False),
        (first.run, True),
    ]
    keys = [it["key"] or "" for it in query(ui.api, "artifacts", first.flow_run_id)]
    assert (len(keys), any("retry" in it for it in keys)) == (5, False)


def test_a_run_that_is_deleted_goes_on_to_its_own_verdict(ui, tmp_path):
    with a_going_run(ui, tmp_path) as (process, report):
        press(ui.page, ui.url, report.flow_run_id, "Delete")
        wait_until(lambda: httpx.get(f"{ui.api}/flow_runs/{report.flow_run_id}").is_client_error)
        (tmp_path / "go").touch()
        assert process.wait(120) == 0, "".join(process.lines)
    assert "deleted in Prefect" in "".join(process.lines)


def test_ctrl_c_is_no_failure_and_a_quick_retrys_failure_is_told_at_once(ui, tmp_path):
    with a_going_run(ui, tmp_path) as (process, report):
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    state = httpx.get(f"{ui.api}/flow_runs/{report.flow_run_id}").json()["state_type"]
    assert state == "CANCELLED"
    write_sweep(tmp_path, ["tests.models.shapes:failing_to_load"], ["portable-fp32"])
    report = finished(ui, tmp_path, "run", "sweep.yaml", **ui.own)
    assert f"Run {report.run}: 1 error. failing_to_load/portable-fp32" in ui.notes.get_nowait()
    press(ui.page, ui.url, report.flow_run_id, "Retry")
    assert f"a retry of {report.run}" in ui.notes.get(timeout=120)


def test_a_late_retry_takes_new_rules_and_leaves_the_nights_as_they_were(ui, tmp_path):
    write_sweep(tmp_path, RESIZE, ["xnnpack-fp32"], name="ruled")
    command = "run", "sweep.yaml", "--junit", "night.xml"
    older, newer = (finished(ui, tmp_path, *command) for _ in range(2))
    rules = {"keep_on_cpu": [{"ops": "upsample_bilinear2d"}]}
    write_sweep(tmp_path, RESIZE, [{"backend": "xnnpack", "rules": rules}], name="ruled")
    press(ui.page, ui.url, older.flow_run_id, "Retry")
    assert ended(ui.api, older.flow_run_id, attempts=2)["state_type"] == "COMPLETED"
    assert (latest(tmp_path).run, newer.run in (tmp_path / "night.xml").read_text()) == (
        newer.run,
        True,
    )
    shown = {
        it["key"].rpartition("-")[0]: it["data"]
        for it in query(ui.api, "artifacts", older.flow_run_id)
        if it["key"]
    }
    assert "✗ gap" in shown["ruled-matrix"]
    assert "✓ pass" in shown["ruled-retry-matrix"]
    assert "on 2 night(s)" in shown["ruled-retry-fractional-resize-xnnpack-fp32"]
    ui.page.goto(re.search(r"\((.*)\)", shown["ruled-history"])[1])
    expect(ui.page.locator(".row .first")).to_have_text(["×", "×"])
    ui.page.locator(".row .retry").click()
    expect(ui.page.locator("#cell h2")).to_contain_text("pass")
    ui.page.goto(ui.reports)
    expect(ui.page.locator("body")).to_contain_text("has no finished run")


def test_a_cancelled_fix_searches_again(ui, tmp_path):
    write_sweep(tmp_path, RESIZE, ["xnnpack-fp32"])
    night = finished(ui, tmp_path, "run", "sweep.yaml")
    with running(OPGAP, "fix", cwd=tmp_path, **ui.shared) as process:
        printed(process, r"Run \S+ of")
        stopped = latest(tmp_path)
        post(
            f"{ui.api}/flow_runs/{stopped.flow_run_id}/set_state",
            json={"state": {"type": "CANCELLING"}},
        )
        assert process.wait(60) == 1
    press(ui.page, ui.url, stopped.flow_run_id, "Retry")
    assert ended(ui.api, stopped.flow_run_id, attempts=2)["state_name"] == "Fixed"
    assert (latest(tmp_path).parent, latest(tmp_path).cells[0].verdict) == (night.run, "pass")


def test_a_killed_schedules_retry_runs_and_of_its_missed_nights_only_the_last(ui, tmp_path):
    write_sweep(tmp_path, ["tests.models.shapes:failing_to_load"], ["portable-fp32"], name="left")
    command = (
        OPGAP,
        "schedule",
        "sweep.yaml",
        "--cron",
        f"0 {(time.gmtime().tm_hour + 12) % 24} * * *",
    )
    with running(*command, cwd=tmp_path, **ui.shared) as process:
        printed(process, "Scheduled")
        deployment = httpx.get(f"{ui.api}/deployments/name/opgap-sweep/left").json()["id"]
        ui.page.goto(f"{ui.url}/v2/deployments/deployment/{deployment}/run")
        form = ui.page.get_by_role("tabpanel", name="Form")
        expect(form).to_contain_text("targets")
        assert "max_bytes" not in form.inner_text()
        process.kill()
    printed(ui.process, "The schedule of 'left' is on")

    def scheduled():
        own = {"deployments": {"id": {"any_": [deployment]}}, "sort": "EXPECTED_START_TIME_ASC"}
        found = post(f"{ui.api}/flow_runs/filter", json=own).json()
        return len(found) >= 3 and [it["id"] for it in found[:3]]

    nights = wait_until(scheduled, pause=0.5)
    # The machine has been off for three nights.
    with sqlite3.connect(ui.own["PREFECT_HOME"] / "prefect.db", timeout=60) as database:
        for day, night in enumerate(nights, 1):
            database.execute(
                "update flow_run set expected_start_time = ?1, next_scheduled_start_time = ?1"
                " where id = ?2",
                (f"2025-03-0{day} 02:00:00.000000", night),
            )
            database.execute(
                "update flow_run_state set state_details = '{}' where flow_run_id = ?", (night,)
            )
    assert ended(ui.api, nights[2])["state_type"] == "FAILED"
    states = [httpx.get(f"{ui.api}/flow_runs/{it}").json()["state_name"] for it in nights[:2]]
    assert states == ["Skipped", "Skipped"]
    press(ui.page, ui.url, nights[2], "Retry")
    assert ended(ui.api, nights[2], attempts=2)["state_type"] == "FAILED"


def test_a_busy_database_refuses_no_quick_run(ui):
    deployment = httpx.get(f"{ui.api}/deployments/name/opgap-sweep/started by hand").json()["id"]

    def quick_run(_):
        address = f"{ui.api}/deployments/{deployment}/create_flow_run"
        return httpx.post(address, json={"state": {"type": "PENDING"}}, timeout=60).status_code

    with ThreadPoolExecutor(4) as threads:
        assert {*threads.map(quick_run, range(24))} == {httpx.codes.CREATED}
