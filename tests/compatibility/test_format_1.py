"""A store that the first release wrote, with what its `opgap show --json` printed for each run.

Its runs are a night that passes, a night with a fault, a fix of that, and an import.
"""

import json
import os
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import opgap
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import entries_in
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.opening import open_store
from tests.helpers import RUNNER, opgap_command, rerun

WRITTEN_AT = "/srv/project/.opgap"


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    shown = {
        file.stem: json.loads(file.read_text().replace(WRITTEN_AT, str(tmp_path / "store")))
        for file in sorted(tmp_path.glob("shown/*.json"))
    }
    return SimpleNamespace(store=tmp_path / "store", shown=shown, runs=[*shown])


def within(new, old):
    """The new value without the fields that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(new[key], old[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, new, old))
    return new


def test_every_run_shows_as_it_did(old):
    assert len(old.runs) == 4
    for run, shown in old.shown.items():
        now = json.loads(opgap_command("show", run, "--json", "--store", old.store).stdout)
        assert within(now, shown) == shown


def test_its_tables_and_tensors_open(old):
    run, cell = opgap.open_run(old.runs[1], store=old.store), "resize/xnnpack-int8"
    assert run.tensor(cell, 2).shape == run.tensor(cell, 2, side="reference").shape == (1, 2, 8, 8)
    assert run.gaps(cell)["beyond_rounding"].to_pylist() == [False, True, False]
    plan = opgap_command("show", run.id, cell, "--plan", "--store", old.store).stdout
    assert "upsample_bilinear2d" in plan


def test_it_diffs(old):
    done = opgap_command("diff", *old.runs[:2], "--json", "--store", old.store)
    then = old.shown[old.runs[1]]["changes"]
    assert within(json.loads(done.stdout)["changes"], then) == then != []


@pytest.mark.parametrize("stage", ["handles", "lower", "gap"])
def test_it_reruns_from_what_each_stage_stored(server, old, monkeypatch, stage):
    monkeypatch.setenv("PATH", str(Path(RUNNER).parent), prepend=os.pathsep)
    run = rerun(old.store, old.runs[1], from_stage=stage, targets=["xnnpack-int8"])
    then, now = old.shown[old.runs[1]]["cells"][1], run.cells[1]
    assert (now.stages[stage], now.stages["export"]) == ("ran", "cached")
    assert now.sqnr_db == pytest.approx(then["sqnr_db"], abs=0.5)
    assert [list(it.handles) for it in now.culprits] == [it["handles"] for it in then["culprits"]]
    # Its runner was missing then.
    assert (run.cell("resize/board").verdict, run.cell("resize/board").operators.measured) == (
        "pass",
        3,
    )


def test_it_prunes_and_keeps_what_the_other_runs_need(old):
    done = opgap_command("gc", "--older-than", "0", "--store", old.store)
    assert f"Removed run {old.runs[0]}" in done.stdout
    store = open_store(old.store)
    assert [run.id for run in RunFolder.all(store)] == old.runs[1:]
    for run in RunFolder.all(store):
        for index in range(len(run.report().cells)):
            assert all(store.find(it.entry, Stored) for it in entries_in(run.progress(index)))


def test_a_target_that_no_backend_has_is_no_damage(old):
    header = old.store / "runs" / old.runs[1] / "run.json"
    header.write_text(header.read_text().replace('"backend": "qnn"', '"backend": "gone"'))
    cell = opgap.open_run(old.runs[1], store=old.store).cell("resize/qnn-fp16")
    assert (cell.verdict, cell.limit_db, cell.options["backend"]) == ("gap", 30, "gone")
