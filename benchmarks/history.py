"""How soon the history of a year opens."""

import os
import shutil
import socket
import statistics
import subprocess
import time
from datetime import timedelta
from pathlib import Path

from benchmarks.measuring import OPGAP, measure, measure_sweep, print_table
from opgap.artifacts.history.summaries import read_summaries
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store

_NIGHTS, _CELLS, _REPEATS = 365, 100, 3


def open_history(folder: Path) -> None:
    from playwright.sync_api import sync_playwright

    store = folder / "year"
    _fill(store, folder / "first")
    start = time.perf_counter()
    read_summaries(open_store(str(store)))
    rows: list[tuple[str, float]] = [
        ("summarizing the runs of an earlier release, once", time.perf_counter() - start)
    ]
    shown = [measure([[OPGAP, "show", "--history", "--store", store]]) for _ in range(_REPEATS)]
    rows.append(("opgap show --history", statistics.median(it.wall_s for it in shown)))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"http://127.0.0.1:{unused.getsockname()[1]}"
    command = OPGAP, "ui", "--no-browser", "--port", "0", "--store", str(store)
    environment = {**os.environ, "OPGAP_REPORT_URL": address}
    with (
        sync_playwright() as playwright,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as ui,
    ):
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            assert ui.stdout
            ui.stdout.readline()
            for name in ("the page, as soon as opgap ui is ready", "the page, again"):
                page, start = browser.new_page(), time.perf_counter()
                page.goto(address)
                page.get_by_role("group").nth(_CELLS - 1).wait_for()
                rows.append((name, time.perf_counter() - start))
        finally:
            ui.terminate()
    print_table(["", "seconds"], ([name, f"{it:.2f}"] for name, it in rows))


def _fill(store: Path, first: Path) -> None:
    """With the cells of one real run under many names, of which those with a gap come and go."""
    _, report = measure_sweep("demo", "--store", first)
    header, year = RunFolder.find(open_store(str(first))).header(), open_store(str(store))
    passing = next(it for it in report.cells if it.verdict == "pass")
    failing = next(it for it in report.cells if it.verdict == "gap")
    for night in range(_NIGHTS):
        started = header.started - timedelta(days=_NIGHTS - night)
        run = RunFolder.create(year, header.model_copy(update={"started": started}))
        cells = (
            (failing if (at + night // 20) % 10 == 0 else passing).model_copy(
                update={"model": f"model-{at}", "target": passing.target}
            )
            for at in range(_CELLS)
        )
        run.finish(report.model_copy(update={"run": run.id, "cells": tuple(cells)}), "")
