"""The Prefect UI, in headless Chromium."""

import httpx
import pytest
from playwright.sync_api import expect

import opgap
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from tests.flows.test_interruption import HANGING
from tests.flows.test_schedule import ended
from tests.helpers import OPGAP, free_port, printed, query, running, wait_until, write_sweep
from tests.models.edited import HOSTILE_NAME, model_code
from tests.system.browsing import CULPRIT, open_page, press

pytestmark = pytest.mark.system


@pytest.fixture
def page():
    with open_page() as opened:
        yield opened


def submit(page):
    with page.expect_response("**/create_flow_run") as created:
        page.get_by_role("button", name="Submit").click()
    assert created.value.ok, created.value.text()
    return created.value.json()["id"]


def test_opgap_ui_leads_from_an_earlier_run_to_its_culprit_and_report_and_retries_it(
    page, tmp_path
):
    (tmp_path / "model.py").write_text(
        model_code('nn.Upsample(scale_factor=1.7, mode="bilinear"),')
    )
    (tmp_path / "elsewhere").mkdir()
    models = [
        {"name": HOSTILE_NAME, "source": "model.py:build"},
        "tests.models.shapes:failing_to_load",
    ]
    file = write_sweep(tmp_path, models, ["xnnpack-fp32"], name="morning")
    settings = {
        "PREFECT_API_URL": None,
        "PREFECT_HOME": tmp_path / "home",
        "OPGAP_REPORT_URL": f"http://127.0.0.1:{free_port()}",
    }
    with running(
        OPGAP, "run", file, "--store", tmp_path / "store", cwd=tmp_path, **settings
    ) as sweep:
        assert sweep.wait(300) == 1
    run = opgap.open_run(store=tmp_path / "store")
    with running(OPGAP, "ui", "--port", 0, cwd=tmp_path / "elsewhere", **settings) as ui:
        page.goto(printed(ui, r"UI: (\S+)")[1])
        page.get_by_role("link", name="Runs", exact=True).click()
        page.get_by_role("link", name=f"morning {run.id}").first.click()
        expect(page.get_by_text(f"{HOSTILE_NAME}/xnnpack-fp32 gap: peak memory")).to_be_visible()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("morning-matrix").click()
        expect(page.get_by_role("cell", name=HOSTILE_NAME, exact=True)).to_be_visible()
        expect(page.get_by_role("cell", name=CULPRIT)).to_be_visible()
        expect(page.get_by_text("an unexpected gap or error").first).to_be_visible()
        page.goto(page.get_by_role("link", name="Full report").get_attribute("href"))
        expect(page.locator(".culprit")).to_contain_text(CULPRIT)

        # Fixed, and it reads a file by its relative path.
        (tmp_path / "model.py").write_text(f"{model_code('')}\nopen('sweep.yaml').close()\n")
        press(page, printed(ui, r"UI: (\S+)")[1], run.report.flow_run_id, "Retry")

        def retried():
            latest = opgap.open_run(store=tmp_path / "store").report
            return latest if latest.parent == run.id and latest.finished else None

        again = wait_until(retried, pause=0.5)
        api = printed(ui, r"UI: (\S+)")[1] + "/api"
        ended(api, again.flow_run_id, attempts=2)
        shown = query(api, "artifacts", again.flow_run_id)
    assert [cell.verdict for cell in again.cells] == ["pass", "error"]
    assert [change.kinds for change in again.changes if change.model == HOSTILE_NAME] == [
        ("fixed",)
    ]
    pages = [it for it in shown if "[Full report]" in str(it["data"])]
    assert sorted((again.run in it["data"], "retry" in it["key"]) for it in pages) == [
        *[(False, False)] * 3,
        *[(True, True)] * 3,
    ]
    assert [it["type"] for it in shown].count("progress") == 1


def test_the_ui_cancels_a_run_and_a_custom_one_keeps_its_name_and_speaks_of_parameters(
    server, page, tmp_path
):
    (tmp_path / "slow.py").write_text(HANGING)
    write_sweep(tmp_path, ["slow.py:build"], ["portable-fp32"], name="buttons")
    ui, reports = server.removesuffix("/api"), f"http://127.0.0.1:{free_port()}"
    schedule = OPGAP, "schedule", "sweep.yaml", "--cron", "0 2 1 1 *"
    with running(*schedule, cwd=tmp_path, OPGAP_REPORT_URL=reports) as scheduler:
        with running(OPGAP, "run", "sweep.yaml", cwd=tmp_path) as by_hand:
            wait_until((tmp_path / "started").exists)
            flow_run = opgap.open_run(store=tmp_path / ".opgap").report.flow_run_id
            press(page, ui, flow_run, "Cancel")
            assert by_hand.wait(60) == 1
        assert "To finish it: opgap rerun" in "".join(by_hand.lines)
        assert httpx.get(f"{server}/flow_runs/{flow_run}").json()["state_type"] == "CANCELLED"

        printed(scheduler, "Scheduled")
        (tmp_path / "started").unlink()
        deployment = httpx.get(f"{server}/deployments/name/opgap-sweep/buttons").json()["id"]
        for name, file in (("wrong file", "slow.py"), ("my try", "sweep.yaml")):
            page.goto(f"{ui}/v2/deployments/deployment/{deployment}/run")
            page.get_by_role("textbox", name="Run Name").fill(name)
            page.get_by_role("tabpanel", name="Form").get_by_role("textbox").first.fill(file)
            flow_run = submit(page)
            if file == "slow.py":
                assert "Give a model with 'models'" in ended(server, flow_run)["state"]["message"]
        wait_until((tmp_path / "started").exists)
        page.goto(f"{ui}/v2/runs/flow-run/{flow_run}")
        run = opgap.open_run(store=tmp_path / ".opgap")
        expect(page.get_by_text(f"my try {run.id}").first).to_be_visible()
    # Ctrl-C has come in the middle of that run.
    assert (scheduler.returncode, "Traceback" in "".join(scheduler.lines)) == (0, False)
    assert not RunFolder.find(open_store(tmp_path / ".opgap"), run.id).is_live()
    assert httpx.get(f"{server}/flow_runs/{flow_run}").json()["state_type"] != "RUNNING"
