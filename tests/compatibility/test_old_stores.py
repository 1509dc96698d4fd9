"""Stores that released commits wrote, with what their `opgap show --json` printed for each run.

Format 1 has a night that passes, a night with a fault, a fix of that, and an import. Format 2 has
two nights of a script, a model with state and one with metrics, and a fix between them.
"""

import json
import os
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import opgap
from opgap.artifacts.formats import StoreError
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import entries_in
from opgap.artifacts.runs.pruning import plan_pruning
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.opening import open_store
from tests.helpers import RUNNER, opgap_command, rerun

WRITTEN_AT = "/srv/project/.opgap"


BOTH = pytest.mark.parametrize("old", [1, 2], indirect=True)
SECOND = pytest.mark.parametrize("old", [2], indirect=True)


@pytest.fixture
def old(request, tmp_path):
    name = f"format-{getattr(request, 'param', 1)}.tar.xz"
    with tarfile.open(Path(__file__).with_name(name)) as archive:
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


@BOTH
def test_every_run_shows_as_it_did(old):
    assert len(old.runs) == len(RunFolder.all(open_store(old.store))) > 2
    for run, shown in old.shown.items():
        now = json.loads(opgap_command("show", run, "--json", "--store", old.store).stdout)
        assert within(now, shown) == shown


def test_its_tables_and_tensors_open(old):
    run, cell = opgap.open_run(old.runs[1], store=old.store), "resize/xnnpack-int8"
    assert run.tensor(cell, 2).shape == run.tensor(cell, 2, side="reference").shape == (1, 2, 8, 8)
    assert run.gaps(cell)["beyond_rounding"].to_pylist() == [False, True, False]
    plan = opgap_command("show", run.id, cell, "--plan", "--store", old.store).stdout
    assert "upsample_bilinear2d" in plan


@BOTH
def test_it_diffs(old):
    done = opgap_command("diff", *old.runs[:2], "--json", "--store", old.store)
    then = old.shown[old.runs[1]]["changes"]
    assert within(json.loads(done.stdout)["changes"], then) == then != []


@pytest.mark.parametrize("stage", ["handles", "lower", "gap"])
def test_it_reruns_from_what_each_stage_stored(old, monkeypatch, stage):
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


@SECOND
def test_its_steps_loops_and_metrics_run_again_without_the_users_files(old):
    run = rerun(old.store, old.runs[0], from_stage="partition")
    for now, then in zip(run.cells, old.shown[old.runs[0]]["cells"], strict=True):
        assert (now.stages["export"], now.stages["lower"]) == ("cached", "ran")
        assert (now.verdict, now.sqnr_db) == (
            then["verdict"],
            pytest.approx(then["sqnr_db"], abs=9),
        )
        assert [list(it.handles) for it in now.culprits] == [
            it["handles"] for it in then["culprits"]
        ]
    counter, classifier, script = run.cells
    assert (counter.free_runs[0].matches, len(counter.calls)) == (True, 3)
    assert [it.device for it in classifier.metrics] == [1, pytest.approx(19.02, abs=0.01)]
    assert (script.operators.measured, script.taps_faithful) == (2, True)
    assert not any("inputs" in change.differences for change in run.report.changes)


@SECOND
def test_a_manifest_of_a_later_release_is_refused_and_kept(old):
    manifest = next(old.store.glob("export/*/manifest.json"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(StoreError, match=r"has format 99.*Upgrade opgap"):
        open_store(old.store).find(f"export/{manifest.parent.name}", Stored)
    assert manifest.exists()


def test_a_half_export_and_programs_that_were_built_late_are_found_where_they_are_now(old):
    run = RunFolder(open_store(old.store), old.runs[1])
    file, whole = old.store / run.folder / "cells/1.json", run.progress(1)
    fields = json.loads(file.read_text())
    fields["export"]["half"] = {"entry": "half/abc"}
    fields["execute"]["built_late"] = {"tapped": fields["lower"].pop("tapped")}
    file.write_text(json.dumps(fields))
    assert run.progress(1).export.casts == {"float16": Stored(entry="half/abc")}
    assert run.progress(1).lower.tapped == whole.lower.tapped is not None


def test_an_entry_of_a_new_kind_is_pruned_and_a_strangers_folder_is_not(old):
    store, stranger = open_store(old.store), old.store / "photos" / ("a" * 24) / "cat.png"
    with store.draft() as draft:
        entry = store.commit(draft, Stored(entry=f"novel/{'b' * 24}")).entry
    stranger.parent.mkdir(parents=True)
    stranger.touch()
    plan_pruning(store, None, None).carry_out(store)
    assert (store.find(entry, Stored), stranger.exists()) == (None, True)


@BOTH
def test_it_prunes_and_keeps_what_the_other_runs_need(old):
    if len(old.runs) == 3:
        # The latest fix stays, and so would the night that it was made from.
        shutil.rmtree(old.store / "runs" / old.runs.pop(1))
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
