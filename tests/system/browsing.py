"""Headless browsers, which may reach nothing but this machine."""

import contextlib
import re
import shutil

from playwright.sync_api import expect, sync_playwright
from selenium import webdriver

CULPRIT = "upsample_bilinear2d in module 1 (handle 2)"
OUT_OF_SIGHT = """selector => [...document.querySelectorAll(selector)]
    .filter(it => it.getBoundingClientRect().right > innerWidth).map(it => it.outerHTML)"""
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def open_page():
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


def open_firefox():
    """Through Selenium, since Playwright drives only its own build of Firefox."""
    firefox, driver = (
        shutil.which("firefox-esr") or shutil.which("firefox"),
        shutil.which("geckodriver"),
    )
    assert firefox and driver, "This test needs Firefox and geckodriver on PATH."  # noqa: PT018
    options = webdriver.FirefoxOptions()
    options.binary_location = firefox
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


def press(page, ui, flow_run, button):
    """One of the buttons on a flow run's page in Prefect."""
    page.goto(f"{ui}/v2/runs/flow-run/{flow_run}")
    page.locator("main button[aria-haspopup=menu]").first.click()
    page.get_by_role("menuitem", name=button).click()
    dialog = page.locator("[role=dialog], [role=alertdialog]")
    with page.expect_response(
        lambda it: flow_run in it.url and it.request.method != "GET"
    ) as answer:
        dialog.get_by_role("button", name=button).last.click()
    assert answer.value.ok, answer.value.text()
