"""The Prefect UI and the HTML report, in headless Chromium."""

import json
import re
import shutil
from pathlib import Path

import httpx
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import opgap
from opgap.artifacts.pages.html import render_page
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.flows.commands.launch import launch_fix
from opgap.flows.scheduling.observer import Observer
from opgap.flows.scheduling.starting import Fix
from tests.flows.test_interruption import HANGING
from tests.flows.test_schedule import ended
from tests.helpers import OPGAP, free_port, printed, query, running, wait_until, write_sweep
from tests.models import labelled
from tests.models.edited import HOSTILE_NAME, model_code

pytestmark = pytest.mark.system
CULPRIT = "upsample_bilinear2d in module 1 (handle 2)"
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.set_viewport_size({"width": 1400, "height": 1000})
        trouble = []
        # Prefect's own pages raise errors of their own, as when one leaves a run's graph.
        page.on("pageerror", lambda error: "/v2/" in page.url or trouble.append(error))
        page.on("dialog", trouble.append)
        page.context.route(
            re.compile(r"^https?://(?!127\.0\.0\.1)"),
            lambda route: (trouble.append(route.request.url), route.abort()),
        )
        yield page
        assert trouble == []


def column(page, number):
    return page.locator(f"#operators tbody td:nth-child({number})").all_inner_texts()


def test_the_report_shows_the_culprit_offline(nights, page):
    page.context.set_offline(True)
    page.goto(Path(nights.runs[1].report.html).as_uri())
    expect(page.locator("#matrix tbody th")).to_have_text(HOSTILE_NAME)
    expect(page.locator("#cell h2")).to_contain_text(f"{HOSTILE_NAME}/xnnpack-fp32: gap")
    expect(page.locator("#changes")).to_contain_text("newly failing")
    expect(page.locator(".culprit")).to_contain_text(CULPRIT)
    for selector, count in (
        (".histogram", 2),
        ("canvas.map", 1),
        (".partition", 1),
        ("#trend circle", 2),
    ):
        expect(page.locator(selector)).to_have_count(count)
    painted = (
        "map => map.getContext('2d').getImageData(0, 0, map.width, map.height).data.some(Boolean)"
    )
    assert page.locator("canvas.map").evaluate(painted)
    page.get_by_role("button", name="local").click()
    assert column(page, 2)[0] == "upsample_bilinear2d"
    page.get_by_role("searchbox").fill("nn.tanh")
    assert column(page, 2) == ["tanh"]


def test_a_report_of_5000_operators_draws_a_page_at_a_time_and_searches_them_all(
    nights, page, tmp_path
):
    report = nights.runs[1].report
    data = json.loads(re.search(r'json">(.*?)</script>', Path(report.html).read_text())[1])
    row = data["cells"][0]["operators"][0]
    data["cells"][0]["operators"] = [[handle, *row[1:]] for handle in range(1, 5001)]
    (tmp_path / "large.html").write_text(render_page(report, data))
    page.goto((tmp_path / "large.html").as_uri())
    assert page.locator("*").count() < 3000
    page.get_by_role("searchbox").fill("4999")
    assert column(page, 1) == ["4999"]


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
        run_page = page.url
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("morning-matrix").click()
        expect(page.get_by_role("cell", name=HOSTILE_NAME, exact=True)).to_be_visible()
        expect(page.get_by_role("cell", name=CULPRIT)).to_be_visible()
        expect(page.get_by_text("an unexpected gap or error").first).to_be_visible()
        page.goto(page.get_by_role("link", name="Full report").get_attribute("href"))
        expect(page.locator(".culprit")).to_contain_text(CULPRIT)

        # Mended, and it reads a file by its relative path.
        (tmp_path / "model.py").write_text(f"{model_code('')}\nopen('sweep.yaml').close()\n")
        page.goto(run_page)
        page.locator("main button[aria-haspopup=menu]").first.click()
        page.get_by_role("menuitem", name="Retry").click()
        page.get_by_role("button", name="Retry").click()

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
    assert [again.run in it["data"] for it in shown if it["type"] != "progress"] == [True] * 4
    assert len(shown) == 5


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
            page.goto(f"{ui}/v2/runs/flow-run/{flow_run}")
            page.locator("main button[aria-haspopup=menu]").first.click()
            page.get_by_role("menuitem", name="Cancel").click()
            page.get_by_role("button", name="Cancel Flow Run").click()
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
            with page.expect_response("**/create_flow_run") as created:
                page.get_by_role("button", name="Submit").click()
            flow_run = created.value.json()["id"]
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


def test_the_report_plots_error_by_size_and_shows_a_cure(server, sweep, store, page):
    shapes = {"dims": {"n": [2, 6]}, "shapes": {"input": ["n", 12]}, "sizes": [3, 6]}
    run = sweep([{"source": "tests.models.cases:wrapped_index", **shapes}], ["portable-fp32"])
    page.goto(Path(run.report.html).as_uri())
    expect(page.locator("#by-size circle title")).to_contain_text(
        ["n=2: gap", "n=3: gap", "n=6: gap"]
    )
    expect(page.locator(".culprit")).to_contain_text("It fails at every size")
    fixed = launch_fix(Fix(RunFolder.find(open_store(store), run.id)), Observer())
    page.goto(Path(fixed.html_uri).as_uri())
    expect(page.locator("#cure")).to_contain_text("use: identity")
    assert query(server, "flow_runs", fixed.report().flow_run_id)[0]["state_name"] == "Fixed"
    expect(page.locator("#by-size circle title")).to_contain_text(
        ["n=2: pass", "n=3: pass", "n=6: pass"]
    )


def test_the_report_shows_metrics_with_their_flips_history_and_front(sweep, store, page, tmp_path):
    torch.save(labelled.data(200), tmp_path / "dev.pt")
    metrics = {"accuracy": {"max_drop": 0.01}}
    model = {"source": "tests.models.labelled:with_outlier", "inputs": str(tmp_path / "dev.pt")}
    run = sweep([{**model, "metrics": metrics}], ["xnnpack-int8"], name="judged")
    page.goto(Path(run.report.html).as_uri())
    expect(page.locator("#matrix a")).to_contain_text("gap accuracy 0.")
    expect(page.locator("[aria-label='Flipped answers'] tbody tr")).to_have_count(
        len(run.cells[0].flips)
    )
    fixed = launch_fix(Fix(RunFolder.find(open_store(store), run.id)), Observer())
    page.goto(Path(fixed.html_uri).as_uri())
    expect(page.locator("#front circle")).to_have_count(len(fixed.report().cells[0].cure.front))
    expect(page.locator(".metric-trend circle")).to_have_count(2)
