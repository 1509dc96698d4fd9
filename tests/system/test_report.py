"""The HTML report, in headless Chromium."""

import json
import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from opgap.artifacts.pages.html import render_page
from tests.helpers import (
    fix,
    opgap_command,
    query,
    run_in_prefect,
)
from tests.models import labelled
from tests.models.edited import HOSTILE_NAME
from tests.system.browsing import CULPRIT, open_page

pytestmark = pytest.mark.system


@pytest.fixture
def page():
    with open_page() as opened:
        yield opened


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
        (".culprit .histogram", 2),
        ("canvas.map", 1),
        (".partition", 1),
        ("#trend circle", 2),
    ):
        expect(page.locator(selector)).to_have_count(count)
    expect(page.locator("#graph .chosen.blamed")).to_contain_text("2 upsample_bilinear2d")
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
    data["cells"][0]["operators"] = [
        [handle, *row[1:4], handle, [[handle - 1, 0]] * (handle > 1), *row[6:9], [handle], 1]
        for handle in range(1, 5001)
    ]
    data["cells"][0]["earlier"] = None
    (tmp_path / "large.html").write_text(render_page(report, data))
    page.goto((tmp_path / "large.html").as_uri())
    assert page.locator("*").count() < 4000
    page.get_by_role("searchbox").fill("4999")
    assert column(page, 1) == ["4999"]
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator("#graph .chosen")).to_have_attribute("data-handle", "4999")


def show(run, store, *arguments):
    return opgap_command("show", run.id, *arguments, "--store", store).stdout


def test_from_the_matrix_to_the_tensor_of_a_passing_cells_operator(precisions, store, page):
    cell = precisions.cell("healthy/xnnpack-int8")
    assert (cell.verdict, cell.culprits) == ("pass", ())
    page.goto(Path(precisions.report.html).as_uri())
    page.locator("#matrix a").last.click()
    expect(page.locator("#cell h2")).to_contain_text(cell.name)
    lines = (
        re.split(r"\s{2,}", it.strip()) for it in show(precisions, store, cell.name).splitlines()
    )
    measured = [it for it in lines if it[0].isdigit() and not it[-1].startswith("in ")]
    assert len(measured) >= 3
    for handle, op, *_, place, local, quantization, accumulated in measured:
        page.locator(f"#graph [data-handle='{handle}']").click()
        last = op.rpartition(" + ")[2]
        expect(page.locator("#operator h3")).to_have_text(re.compile(f"{last} .*handle {handle}"))
        expect(page.locator("#operator .place")).to_contain_text(f"Runs in: {place}. Why: the")
        figures = page.locator("#operator [data-gap] .number").all_inner_texts()
        assert [it.removesuffix(" dB") for it in figures] == [local, quantization, accumulated]

    handle = int(measured[0][0])
    page.goto("about:blank")
    page.goto(f"{Path(precisions.report.html).as_uri()}#cell-2/op-{handle}")
    both = json.loads(show(precisions, store, cell.name, "--handle", handle, "--json"))
    device, reference = (torch.tensor(both[side]["data"]) for side in ("device", "reference"))
    low, high = (
        (it - both["device"]["zero_point"]) * both["device"]["scale"] for it in (-128, 127)
    )
    ends = page.locator("#operator .histogram text").all_text_contents()
    whole = torch.cat([device, reference]).aminmax()
    assert [*map(float, ends)] == pytest.approx([*map(float, whole)], rel=0.01)
    expect(page.locator("#operator .histogram path")).to_have_count(2)
    said = page.locator("#operator").inner_text()
    assert [*map(float, re.search(r"range (\S+) to (\S+)\. ", said).groups())] == pytest.approx(
        [low, high], rel=0.01
    )
    largest = float(re.search(r"The top is (\S+?)\.(?:\s|$)", said)[1])
    assert largest == pytest.approx(float((device - reference).abs().max()), rel=0.01)


def test_a_cell_that_crashed_has_its_graph_too(crashes, page):
    page.goto(Path(crashes.report.html).as_uri())
    expect(page.locator("#graph .chosen.blamed")).to_contain_text("prelu")
    expect(page.locator("#operator")).to_contain_text("It was not measured")


def compared(page):
    rows = page.locator("#compared tbody tr").all()
    return [row.locator("td").all_inner_texts() for row in rows]


def test_two_targets_and_two_nights_are_compared_operator_by_operator(precisions, nights, page):
    page.goto(f"{Path(precisions.report.html).as_uri()}#cell-2")
    page.get_by_label("Compare with").select_option(label="xnnpack-fp16")
    expect(page.locator("#both-along-graph")).to_be_visible()
    here, there = (
        {str(it["debug_handle"]): it["accumulated_sqnr_db"] for it in table.to_pylist()}
        for table in (precisions.gaps(f"healthy/xnnpack-{it}") for it in ("int8", "fp16"))
    )
    both = [row for row in compared(page) if row[6] and row[7]]
    assert len(both) >= 3
    assert [row[6:8] for row in both] == [
        [f"{here[row[0]]:.1f}", f"{there[row[0]]:.1f}"] for row in both
    ]
    page.goto(f"{Path(nights.runs[1].report.html).as_uri()}#cell-0/against-baseline")
    expect(page.get_by_label("Compare with")).to_contain_text(nights.runs[0].id)
    assert [row[1] for row in compared(page) if row[4] == "absent"] == ["upsample_bilinear2d"]


def test_modules_fold_and_a_border_has_its_sizes_also_on_a_narrow_screen(sweep, store, page):
    shapes = {"dims": {"n": [1, 4]}, "shapes": {"input": ["n", 3, 8, 8]}, "sizes": [2]}
    run = sweep([{"source": "tests.models.costly:in_blocks", **shapes}], ["xnnpack-fp32"])
    page.set_viewport_size({"width": 800, "height": 900})
    page.goto(Path(run.report.html).as_uri())
    expect(page.locator("#graph .border text").first).to_contain_text("float32[input")
    places = column(page, 4)
    assert any(it.startswith("partly") for it in places)
    assert (
        places
        == re.findall(r"(?:delegate|partly) \d+|cpu", show(run, store, run.cells[0].name))[
            : len(places)
        ]
    )
    before = page.locator("#graph [data-handle]").count()
    page.get_by_role("button", name="<b>", exact=True).click()
    expect(page.locator("#graph [data-handle]")).to_have_count(before - 2)
    page.get_by_role("button", name="<b>", exact=True).press("Enter")
    expect(page.locator("#graph [data-handle]")).to_have_count(before)
    expect(page.locator("[aria-label='Time by partition'] tr").last).to_contain_text("cpu")
    overflow = "it => it.scrollWidth - it.clientWidth"
    assert [page.locator(it).evaluate(overflow) for it in ("html", ".rows:has(#operators)")] == [
        0,
        0,
    ]


def test_the_report_plots_error_by_size_and_shows_a_cure(server, sweep, store, page):
    shapes = {"dims": {"n": [2, 6]}, "shapes": {"input": ["n", 12]}, "sizes": [3, 6]}
    run = sweep([{"source": "tests.models.cases:wrapped_index", **shapes}], ["portable-fp32"])
    page.goto(Path(run.report.html).as_uri())
    expect(page.locator("#by-size circle title")).to_contain_text(
        ["n=2: gap", "n=3: gap", "n=6: gap"]
    )
    expect(page.locator(".culprit")).to_contain_text("It fails at every size")
    fixed = fix(store, run, by=run_in_prefect)
    page.goto(Path(fixed.report.html).as_uri())
    expect(page.locator("#cure")).to_contain_text("use: identity")
    assert query(server, "flow_runs", fixed.report.flow_run_id)[0]["state_name"] == "Fixed"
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
    fixed = fix(store, run, by=run_in_prefect)
    page.goto(Path(fixed.report.html).as_uri())
    expect(page.locator("#front circle")).to_have_count(len(fixed.report.cells[0].cure.front))
    expect(page.locator(".metric-trend circle")).to_have_count(2)
