"""Deployments: a real schedule, Prefect's own retry, and a work pool."""

import re
import signal
from types import SimpleNamespace

import httpx
import psutil
import pytest

import opgap
from tests.flows.test_interruption import HANGING
from tests.helpers import (
    OPGAP,
    PREFECT,
    free_port,
    is_alive,
    opgap_command,
    post,
    printed,
    query,
    running,
    wait_until,
    write_sweep,
)

FAILS_AT_EXECUTE = "tests.models.cases:grey_channels_last"
TARGETS = ["portable-fp32", "xnnpack-fp32"]


def ended(api, flow_run_id, attempts=1):
    def check():
        found = httpx.get(f"{api}/flow_runs/{flow_run_id}").json()
        is_final = found["state_type"] in ("COMPLETED", "FAILED", "CRASHED")
        return found if is_final and found["run_count"] >= attempts else None

    return wait_until(check, seconds=300, pause=0.5)


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """`opgap schedule` on its own server, after its schedule has fired once."""
    folder = tmp_path_factory.mktemp("schedule")
    write_sweep(folder, ["tests.models.shapes:tiny"], TARGETS, name="night/ly")
    own_server = {"PREFECT_API_URL": None, "PREFECT_HOME": folder / "home"}
    reports = f"http://127.0.0.1:{free_port()}"
    options = "--cron", "* * * * *", "--timezone", "asia/tokyo", "--port", 0, "--junit", "night.xml"
    with running(
        OPGAP,
        "schedule",
        "sweep.yaml",
        *options,
        cwd=folder,
        OPGAP_REPORT_URL=reports,
        **own_server,
    ) as process:
        printed(process, "Scheduled")
        write_sweep(folder, [FAILS_AT_EXECUTE], TARGETS, name="night/ly", fail_on=["worse"])
        api = printed(process, r"UI: (\S+)")[1] + "/api"
        deployment = httpx.get(f"{api}/deployments/name/opgap-sweep/night_ly").json()
        fired = {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
        (flow_run,) = wait_until(
            lambda: post(f"{api}/flow_runs/filter", json=fired).json(), 180, 0.2
        )
        post(f"{api}/deployments/{deployment['id']}/pause_deployment")
        flow_run = ended(api, flow_run["id"])
        run = opgap.open_run(store=folder / ".opgap")
        yield SimpleNamespace(
            api=api, deployment=deployment, flow_run=flow_run, run=run, folder=folder
        )
    assert process.returncode == 0
    assert "Traceback" not in "".join(process.lines), "".join(process.lines)


@pytest.mark.system
def test_the_schedule_fires_on_the_file_as_it_is_then_and_the_results_are_there(night):
    assert night.deployment["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"
    assert (night.flow_run["auto_scheduled"], night.flow_run["state_type"]) == (True, "FAILED")
    assert night.run.report.flow_run_id == night.flow_run["id"]
    assert [(cell.model, cell.verdict) for cell in night.run.cells] == [
        ("grey_channels_last", "pass"),
        ("grey_channels_last", "error"),
    ]
    assert 'errors="1"' in (night.folder / "night.xml").read_text()


@pytest.mark.system
def test_a_schedules_first_night_needs_no_baseline(night):
    assert (night.run.report.fail_on, night.run.report.gate_failures) == (("worse",), set())


@pytest.mark.system
def test_the_ui_links_to_a_report_that_is_served_to_this_machine_only(night):
    (link,) = [
        found
        for found in query(night.api, "artifacts", night.flow_run["id"])
        if "report" in (found["key"] or "")
    ]
    url = re.search(r"\((.*)\)", link["data"])[1]
    assert night.run.id in httpx.get(url).text
    assert f"runs/{night.run.id}/report.html" in httpx.get(url.partition("runs/")[0]).text
    assert httpx.get(url, headers={"Host": "elsewhere.example"}).status_code == 403
    assert httpx.get(url.replace("report.html", "run.json")).status_code == 404


@pytest.mark.system
def test_a_retry_repeats_the_failed_stage_and_a_custom_run_waits_its_turn(night):
    body = {"name": "my try", "parameters": {"targets": ["portable-fp32"]}}
    retry = opgap_command(
        "flow-run", "retry", night.flow_run["id"], command=PREFECT, PREFECT_API_URL=night.api
    )
    assert retry.returncode == 0, retry.stderr
    custom = post(
        f"{night.api}/deployments/{night.deployment['id']}/create_flow_run", json=body
    ).json()
    flow_runs = ended(night.api, night.flow_run["id"], attempts=2), ended(night.api, custom["id"])
    retried, chosen = (
        opgap.open_run(found["name"].split()[-1], store=night.folder / ".opgap").report
        for found in flow_runs
    )
    assert retried.parent == night.run.id
    assert flow_runs[1]["name"] == f"my try {chosen.run}"
    # The model is read again, in case it has been fixed.
    assert [list(cell.stages.values()) for cell in retried.cells] == [
        ["ran"] + ["cached"] * 3 + ["ran", "ran"],
        ["ran"] + ["cached"] * 3 + ["failed", "skipped"],
    ]
    assert [cell.target for cell in chosen.cells] == ["portable-fp32"]
    first, second = sorted((retried, chosen), key=lambda report: report.started)
    assert first.finished < second.started


@pytest.mark.system
def test_on_a_configured_server_a_work_pools_worker_runs_the_sweep(server, tmp_path):
    write_sweep(tmp_path, ["tests.models.shapes:tiny"], ["portable-fp32"], name="pooled")
    post(f"{server}/work_pools/", json={"name": "lab", "type": "process"})
    command = "schedule", "sweep.yaml", "--cron", "0 2 1 1 *", "--work-pool"
    assert "Did you mean 'lab'" in opgap_command(*command, "labs", cwd=tmp_path).stderr
    assert opgap_command(*command, "lab", cwd=tmp_path).returncode == 0
    deployment = httpx.get(f"{server}/deployments/name/opgap-sweep/pooled").json()
    flow_run = post(f"{server}/deployments/{deployment['id']}/create_flow_run", json={}).json()
    with running(PREFECT, "worker", "start", "--pool", "lab", cwd=tmp_path.parent):
        assert ended(server, flow_run["id"])["state_type"] == "COMPLETED"
    assert opgap.open_run(store=tmp_path / ".opgap").ok


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--cron", "at 2"], "no cron expression"),
        (["--cron", "0 2 * * *", "--timezone", "Europe/Berln"], "'Europe/Berlin'"),
    ],
)
def test_a_bad_schedule_is_refused(tmp_path, options, reason):
    result = opgap_command("schedule", "demo", *options, cwd=tmp_path)
    assert (result.returncode, reason in result.stderr) == (2, True), result.stderr


@pytest.mark.system
def test_a_killed_schedule_leaves_nothing_behind_and_does_not_block_the_next_night(tmp_path):
    (tmp_path / "slow.py").write_text(HANGING)
    write_sweep(tmp_path, ["slow.py:build"], ["portable-fp32"])
    command = OPGAP, "schedule", "sweep.yaml", "--cron", "0 2 1 1 *", "--port", 0
    settings = {
        "PREFECT_API_URL": None,
        "PREFECT_HOME": tmp_path / "home",
        "OPGAP_REPORT_URL": f"http://127.0.0.1:{free_port()}",
    }

    def start_a_night(process):
        api = printed(process, r"UI: (\S+)")[1] + "/api"
        deployment = httpx.get(f"{api}/deployments/name/opgap-sweep/sweep").json()
        return api, post(f"{api}/deployments/{deployment['id']}/create_flow_run", json={}).json()[
            "id"
        ]

    with running(*command, cwd=tmp_path, **settings) as process:
        _, killed = start_a_night(process)
        wait_until((tmp_path / "started").exists)
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: not any(map(is_alive, started)), seconds=20)
    write_sweep(tmp_path, ["tests.models.shapes:tiny"], ["portable-fp32"])
    with running(*command, cwd=tmp_path, **settings) as process:
        api, following = start_a_night(process)
        assert [ended(api, run)["state_type"] for run in (killed, following)] == [
            "CRASHED",
            "COMPLETED",
        ]
        with running(OPGAP, "ui", "--port", 0, cwd=tmp_path, **settings) as ui:
            api = printed(ui, r"UI: (\S+)")[1] + "/api"
            printed(ui, "Cannot serve reports")
            process.send_signal(signal.SIGHUP)
            assert process.wait(60) == 0
            assert httpx.get(f"{api}/deployments/name/opgap-sweep/sweep").json()["paused"]
            # The second server takes over the reports, and the stopped schedule's retries.
            post(f"{api}/flow_runs/{following}/set_state", json={"state": {"type": "SCHEDULED"}})
            run = ended(api, following, attempts=2)["name"].split()[-1]
            assert run in httpx.get(f"{settings['OPGAP_REPORT_URL']}/runs/{run}/report.html").text
            deployment = httpx.get(f"{api}/deployments/name/opgap-sweep/sweep").json()["id"]
            post(f"{api}/deployments/{deployment}/resume_deployment")
            printed(ui, "The schedule of 'sweep' is on.* Its nights run here")
