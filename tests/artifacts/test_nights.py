"""The history of a store: since when a cell fails, and what a retry changes."""

import json
import re
import shutil
from pathlib import Path

import pytest

from opgap.artifacts.history import wording
from opgap.artifacts.history.nights import read_history
from opgap.artifacts.store.opening import open_store
from tests.copied_nights import a_month, copy_run
from tests.helpers import opgap_command, rerun
from tests.models.edited import HOSTILE_NAME

CELL = f"{HOSTILE_NAME}/xnnpack-fp32"


def only_cell(store):
    ((cell,),) = (it.cells for it in read_history(open_store(store)).sweeps)
    return cell


def test_a_late_retry_stands_beside_its_night_and_mends_nothing(nights, tmp_path):
    runs, (_, late) = a_month(nights, store := tmp_path / "store")
    shown = opgap_command("show", "--history", "--json", "--store", store)
    (cell,) = json.loads(shown.stdout)["cells"]
    assert (cell["verdict"], cell["fails_since"], len(cell["nights"])) == ("gap", runs[25], 30)
    assert cell["changed"] == "graph (1 operator(s) added, 0 removed)"
    night = cell["nights"][26]
    assert (night["verdict"], [(it["run"], it["verdict"]) for it in night["retries"]]) == (
        "gap",
        [(late, "pass")],
    )
    text = opgap_command("show", "--history", "--store", store).stdout
    assert f"{'·' * 10}×{'·' * 14}{'×' * 5}" in text
    assert "Fails since 2025-03-26 02:00 UTC, on 5 night(s). Different that night: graph" in text
    assert "2025-03-26 02:00: ExecuTorch 1.4.1 -> 1." in text
    one = opgap_command("show", CELL, "--history", "--store", store).stdout
    assert re.search(r"2025-03-27 02:00 +gap \S+ dB +pass \S+ dB on 2025-04-01", one)
    unknown = opgap_command("show", "a/b", "--history", "--store", store)
    assert (unknown.returncode, "No night has the cell 'a/b'" in unknown.stderr) == (2, True)


@pytest.mark.parametrize(("retried_on", "since"), [(1.5, 2), (2.5, 1)])
def test_only_a_retry_before_the_next_night_ends_a_failure(nights, tmp_path, retried_on, since):
    healthy, broken, fixed = (nights.store / "runs" / it.id for it in nights.runs)
    runs = [copy_run(it, tmp_path, day) for day, it in enumerate([healthy, broken, broken])]
    copy_run(fixed, tmp_path, retried_on, runs[1])
    assert only_cell(tmp_path).breaking.run.run == runs[since]
    copy_run(fixed, tmp_path, 3, runs[2])
    assert only_cell(tmp_path).breaking is None


def test_neither_a_retry_that_cannot_run_nor_runs_of_other_cells_hide_a_failure(nights, tmp_path):
    healthy, broken, _ = (nights.store / "runs" / it.id for it in nights.runs)

    def unplugged(report):
        report["cells"][0] |= {"verdict": "not_run", "not_run_reason": "no device"}

    night = copy_run(broken, tmp_path, 0)
    copy_run(healthy, tmp_path, 0.1, night, edit=unplugged)
    for day in range(1, 32):
        run = copy_run(healthy, tmp_path, day, edit=lambda it: it["cells"][0].update(model="b"))
        header = json.loads((file := tmp_path / "runs" / run / "run.json").read_text())
        file.write_text(json.dumps(header | {"request": header["request"] | {"models": ["b"]}}))
    (sweep,) = read_history(open_store(tmp_path)).sweeps
    first = wording.cells_shown(sweep)[0]
    assert (sweep.last_night, first.name, first.breaking.run.run) == (night, CELL, night)


def test_a_stopped_night_counts_once_it_is_finished_and_a_damaged_one_is_named(nights, tmp_path):
    healthy, broken, _ = (nights.store / "runs" / it.id for it in nights.runs)
    runs = [copy_run(it, tmp_path, day) for day, it in enumerate([healthy, healthy, broken])]
    (tmp_path / "runs" / runs[0] / "report.json").write_text("{damaged")
    (tmp_path / "runs" / runs[1] / "summary.json").write_text("{damaged")
    (tmp_path / "runs" / runs[2] / "report.json").unlink()
    shutil.rmtree(tmp_path / "runs" / runs[2] / "cells")
    finished = copy_run(broken, tmp_path, 2.1, runs[2])
    assert read_history(open_store(tmp_path)).unreadable == runs[:1]
    firsts = [(it.first.run.run, it.retries) for it in only_cell(tmp_path).nights.values()]
    assert firsts == [(runs[1], []), (finished, [])]


def test_the_trend_has_a_point_for_each_night_and_its_retry_beside_it(nights, tmp_path):
    runs, (_, late) = a_month(nights, store := tmp_path / "store")
    page = Path(rerun(store, runs[-1]).report.html).read_text()
    trend = json.loads(re.search(r'json">(.*?)</script>', page)[1])["cells"][0]["trend"]
    assert [it[:2] for it in trend[25:]] == [[it, "gap"] for it in runs[25:]]
    assert [it[:2] for it in trend[26][4]] == [[late, "pass"]]
