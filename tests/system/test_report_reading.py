"""What a reader of the report finds there, and how they move in it."""

import json
import multiprocessing
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from tests.helpers import fix, opgap_command
from tests.models import language
from tests.system.browsing import OUT_OF_SIGHT, open_page

pytestmark = pytest.mark.system


@pytest.fixture
def page():
    with open_page() as opened:
        yield opened


@pytest.fixture(scope="module")
def llama(sweep, tmp_path_factory):
    model = language.save_llama(tmp_path_factory.mktemp("reading"))
    generate = {"prompts": str(model.parent / "prompts.txt"), "tokens": 8, "max_kl": 0.0001}
    return sweep([{"source": f"hf:{model}", "generate": generate}], ["xnnpack-8da4w"])


@pytest.fixture(scope="module")
def fallbacks(sweep):
    """Timed and profiled while every core has other work."""
    spinning = multiprocessing.get_context("spawn")
    busy = [spinning.Process(target=sum, args=[range(10**12)]) for _ in range(3)]
    try:
        for process in busy:
            process.start()
        return sweep(["tests.models.costly:with_many_fallbacks"], ["xnnpack-fp32"])
    finally:
        for process in busy:
            process.kill()


def visit(page, run, place=""):
    page.goto(Path(run.report.html).as_uri() + place)


def data_of(run):
    return json.loads(re.search(r'json">(.*?)</script>', Path(run.report.html).read_text())[1])


def test_every_fallback_is_listed_and_linked_and_a_cut_list_says_so(fallbacks, store, page):
    visit(page, fallbacks)
    count = page.locator(".fallback").count()
    assert count > 10
    text = opgap_command("show", fallbacks.id, "--plan", "--store", store).stdout
    assert f"and {count - 10} more" in text
    page.locator(".fallback", has_text="× cumsum").get_by_role("link").click()
    expect(page.locator("#operator h3")).to_contain_text("cumsum")
    page.get_by_label("Largest modules").get_by_role("link").first.click()
    expect(page.locator("#operator h3")).to_contain_text("conv2d")


def test_on_a_busy_machine_the_parts_add_up_or_are_not_given(fallbacks, page):
    (cell,) = fallbacks.cells
    visit(page, fallbacks)
    if not cell.files.times:
        expect(page.get_by_text("no profile added up")).to_be_visible()
        return
    times = pq.read_table(cell.files.times).to_pylist()
    total = sum(it["ms"] for it in times if it["kind"] in ("partition", "operator"))
    assert total == pytest.approx(cell.latency_ms, abs=0.25 * cell.latency_ms + 0.05)
    expect(page.get_by_label("Slowest operators").locator("h3")).to_contain_text("(10 of ")


def test_a_group_has_the_names_of_all_its_operators_also_where_it_is_compared(precisions, page):
    visit(page, precisions, "#cell-2/against-0")
    rows = [it.locator("td").all_inner_texts() for it in page.locator("#compared tbody tr").all()]
    assert any(re.fullmatch(r"conv2d \+ .*relu", it[1]) for it in rows)
    assert "relu" not in [it[1] for it in rows]
    levels = [200 if it[3] == "exact" else float(it[3]) for it in rows]
    assert levels == sorted(levels)


def test_a_language_models_graph_has_what_computes_and_the_shapes_that_are_read(llama, page):
    visit(page, llama)
    page.get_by_role("searchbox").fill("layers.1.self_attn")
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator("#operator h3")).to_contain_text("linear in module model.model.layers.1.")
    drawn = " ".join(page.locator("#graph [data-handle] title").all_text_contents())
    assert "scaled_dot_product_attention" in drawn
    assert not re.search(r"\b(view|transpose|reshape|slice|expand|unsqueeze) in", drawn)
    data = data_of(llama)
    attention = next(
        it for it in data["cells"][0]["operators"] if "dot_product" in data["strings"][it[2][0]]
    )
    # Its query, keys and values come in heads, which is not how their makers left them.
    assert [data["strings"][it].count(",") for _, it in attention[5]][:3] == [3, 3, 3]


def test_a_culprit_has_the_figures_of_its_row_and_of_its_layer(llama, page):
    (cell,) = llama.cells
    rows = {it["debug_handle"]: it for it in llama.gaps(cell.name).to_pylist()}
    for culprit in cell.culprits:
        row = rows[rows[culprit.handles[-1]]["group_handle"]]
        assert f" {row['quantization_sqnr_db']:.1f} dB" in culprit.finding
    (head,) = [it for it in cell.culprits if it.modules == ("model.lm_head",)]
    (layer,) = [it for it in cell.generation.layers if it.name == "model.lm_head"]
    assert head.effect_kl == pytest.approx(layer.harm_kl)
    visit(page, llama)
    page.get_by_label("Layers", exact=True).get_by_role("link", name="model.lm_head").click()
    expect(page.locator("#operator h3")).to_contain_text("model.lm_head")


def test_the_first_token_that_differs_is_marked(llama, page):
    visit(page, llama)
    found = llama.cells[0].generation
    texts = zip(found.reference_text, found.device_text, strict=True)
    words = (zip(*map(str.split, it), strict=False) for it in texts)
    firsts = [next((it for it in pairs if it[0] != it[1]), ()) for pairs in words]
    expected = [word for it in firsts for word in it]
    assert ([*map(str.strip, page.locator("mark").all_inner_texts())], bool(expected)) == (
        expected,
        True,
    )


def test_it_explains_its_words_names_the_next_commands_and_a_cures_program(sweep, store, page):
    run = sweep(["tests.models.cases:fractional_resize"], ["xnnpack-fp32"])
    visit(page, run)
    page.get_by_text("What the words mean").click()
    expect(page.get_by_text("An operator's number")).to_be_visible()
    assert page.locator("#commands pre").all_inner_texts() == [
        f"opgap fix {run.id} --cell {run.cells[0].name} --store {store}",
        f"opgap repro {run.id} {run.cells[0].name} --store {store}",
    ]
    visit(page, fixed := fix(store, run))
    program = page.locator("#cure p", has_text="Program:").locator("code").inner_text()
    assert Path(program).samefile(fixed.cells[0].files.program)


def test_no_figure_is_out_of_sight_on_a_phone(llama, precisions, page):
    page.set_viewport_size({"width": 390, "height": 800})
    for run, place in (llama, ""), (precisions, "#cell-2/against-0"):
        visit(page, run, place)
        expect(page.locator("#operators td.number").first).to_be_visible()
        assert page.evaluate(OUT_OF_SIGHT, "td.number, .verdict") == []


def test_a_link_works_again_and_back_a_reload_and_the_keyboard_keep_the_place(llama, page):
    page.set_viewport_size({"width": 1400, "height": 600})
    visit(page, llama)
    for _ in range(2):
        page.evaluate("scrollTo(0, 0)")
        expect(page.locator("#operator h3")).not_to_be_in_viewport()
        page.get_by_role("link", name="Show it in the graph").first.click()
        expect(page.locator("#operator")).to_be_in_viewport()

    def place():
        return page.evaluate("[scrollY, document.querySelector('.rows').scrollTop]"), [
            page.locator(it).first.inner_text() for it in ("#operator h3", "#operators tbody tr")
        ]

    page.locator("#operators").get_by_role("button", name="quantization").click()
    (link := page.locator("#operators tbody a").nth(40)).scroll_into_view_if_needed()
    before = place()
    link.click()
    assert place() != before
    page.go_back()
    expect(page.locator("#operator h3")).to_have_text(before[1][0])
    assert place() == before
    page.reload()
    assert place() == before

    (node := page.locator("#graph [data-handle]:not(.chosen)").first).focus()
    handle = node.get_attribute("data-handle")
    page.keyboard.press("Enter")
    expect(page.locator("#graph .chosen:focus")).to_have_attribute("data-handle", handle)
