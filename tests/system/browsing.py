"""A page in headless Chromium, which may reach nothing but this machine."""

import contextlib
import re
import shutil

from playwright.sync_api import expect, sync_playwright

CULPRIT = "upsample_bilinear2d in module 1 (handle 2)"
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
