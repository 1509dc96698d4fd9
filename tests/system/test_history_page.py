"""The history page, in Chromium and in Firefox."""

import pytest
from playwright.sync_api import expect
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from opgap.artifacts.pages.history import HISTORY_PAGE, write_history
from opgap.artifacts.store.opening import open_store
from tests.copied_nights import a_month
from tests.models.edited import HOSTILE_NAME
from tests.system.browsing import CULPRIT, OUT_OF_SIGHT, open_firefox, open_page

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def month(nights, tmp_path_factory):
    runs, _ = a_month(nights, store := tmp_path_factory.mktemp("month") / "store")
    write_history(open_store(store))
    return (store / HISTORY_PAGE).as_uri(), runs


@pytest.mark.parametrize("width", [390, 1400])
def test_it_says_since_when_and_what_changed_and_leads_to_the_operator(month, width):
    address, runs = month
    with open_page() as page:
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(address)
        row = page.get_by_role("group", name=f"{HOSTILE_NAME}/xnnpack-fp32")
        marks = row.locator(".first").all_inner_texts()
        assert [day for day, it in enumerate(marks) if it == "×"] == [10, 25, 26, 27, 28, 29]
        expect(row.locator(".retry.good")).to_have_count(2)
        expect(row.locator(".now")).to_contain_text("gap")
        expect(row.locator(".since")).to_contain_text("Different that night: graph")
        expect(page.locator(".upgrade")).to_contain_text("2025-03-26 02:00: ExecuTorch 1.4.1 ->")
        assert runs[25] in row.get_by_role("link", name="since 2025-03-26").get_attribute("href")
        assert page.evaluate(OUT_OF_SIGHT, ".first, .now a") == []
        row.get_by_role("link", name=CULPRIT).click()
        expect(page.locator("#operator h3")).to_contain_text(CULPRIT)
        assert runs[29] in page.url
        page.get_by_role("link", name="The last nights").click()
        expect(page.locator("h1")).to_have_text("The last nights")


def test_firefox_follows_it_to_the_graph_and_keeps_the_place(month):
    with open_firefox() as browser:

        def shows(text):
            heading = "return document.querySelector('#operator h3')?.textContent ?? ''"
            WebDriverWait(browser, 30).until(lambda it: text in it.execute_script(heading))

        browser.get(month[0])
        browser.find_element(By.PARTIAL_LINK_TEXT, CULPRIT).click()
        shows(CULPRIT)
        browser.execute_script("document.querySelector('#graph [data-handle=\"4\"]').focus()")
        browser.switch_to.active_element.send_keys(Keys.ENTER)
        shows("tanh")
        assert browser.switch_to.active_element.get_attribute("data-handle") == "4"
        browser.find_element(By.CSS_SELECTOR, "input[type=search]").send_keys("conv")
        browser.refresh()
        shows("tanh")
        search = browser.find_element(By.CSS_SELECTOR, "input[type=search]")
        assert search.get_attribute("value") == "conv"
        browser.back()
        shows(CULPRIT)
