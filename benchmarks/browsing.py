"""The report of a language model with 30 layers: its size, and how soon it can be used."""

import shutil
import statistics
import time
from pathlib import Path

from benchmarks.measuring import HERE, measure_sweep, print_table

_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_MB, _MOST_SECONDS, _REPEATS = 15, 3, 3


def browse_report(folder: Path) -> None:
    options = (
        "--prompts",
        HERE.parent / "examples/prompts.txt",
        "--tokens",
        "8",
        "--store",
        folder / "store",
    )
    _, report = measure_sweep("--model", _MODEL, "--target", "xnnpack-8da4w", *options)
    print(f"{report.cells[0].operators.measured} operators measured")
    time_page(Path(str(report.html)))


def time_page(file: Path) -> None:
    from playwright.sync_api import sync_playwright

    opening, finding = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(_REPEATS):
            page, start = browser.new_page(), time.perf_counter()
            page.goto(file.as_uri())
            page.locator("#graph .chosen").wait_for()
            page.locator("#operator .histogram").wait_for()
            opening.append(time.perf_counter() - start)
            start = time.perf_counter()
            page.get_by_role("searchbox").fill("layers.17.mlp.down_proj")
            page.get_by_role("searchbox").press("Enter")
            page.locator("#operator h3", has_text="layers.17").wait_for()
            finding.append(time.perf_counter() - start)
    figures = (
        ("size, MB", file.stat().st_size / 1e6, _MOST_MB),
        ("until the graph and a tensor are drawn, s", statistics.median(opening), _MOST_SECONDS),
        (
            "finding and opening another layer's operator, s",
            statistics.median(finding),
            _MOST_SECONDS,
        ),
    )
    rows = ([name, f"{it:.1f}", f"{most}{' MISSED' * (it > most)}"] for name, it, most in figures)
    print_table(["", "measured", "at most"], rows)
