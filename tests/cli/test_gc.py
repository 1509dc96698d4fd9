import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest

import opgap
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import entries_in
from opgap.artifacts.store import leases
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.opening import open_store
from opgap.configs.loading import Request
from opgap.flows.starting import start_afresh
from tests.helpers import opgap_command, wait_until


@pytest.fixture
def copy(nights, tmp_path):
    return shutil.copytree(nights.store, tmp_path / "store")


def gc(store, *arguments):
    result = opgap_command("gc", *arguments, "--store", store)
    assert result.returncode == 0, result.stderr
    return result.stdout


def files(store):
    return {path for path in store.rglob("*") if path.is_file()}


def remaining(store):
    """The runs that are left, each of which must still have all that it refers to."""
    runs = RunFolder.all(open_store(store))
    for run in runs:
        assert all(run.store.find(stored.entry, Stored) for stored in entries_in(run.progress(0)))
    return [run.id for run in runs]


def edit_header(store, run, change):
    file = store / "runs" / run.id / "run.json"
    header = json.loads(file.read_text())
    change(header)
    file.write_text(json.dumps(header))


def test_a_dry_run_says_what_the_real_one_does_and_changes_nothing(copy):
    before = files(copy)
    planned = gc(copy, "--max-size", "1kB", "--dry-run")
    assert files(copy) == before
    assert gc(copy, "--max-size", "1kB") == planned.replace("Would remove", "Removed")
    assert files(copy) < before


def test_age_removes_old_runs_but_not_the_entries_that_later_ones_share(nights, copy):
    for run in nights.runs[:2]:
        edit_header(copy, run, lambda header: header.update(started="2020-01-01T00:00:00Z"))
    (copy / "notes/mine").mkdir(parents=True)
    (copy / "notes/mine/todo.txt").touch()
    assert "Removed 2 run(s)" in gc(copy, "--older-than", "30d")
    assert remaining(copy) == [nights.runs[2].id]
    assert [len(list((copy / kind).iterdir())) for kind in ("export", "timed")] == [1, 1]
    assert (copy / "notes/mine/todo.txt").exists()
    run = opgap.open_run(store=copy)
    assert run.tensor(run.cells[0].name, 1).shape == (1, 4, 9, 9)


def test_size_removes_the_oldest_first_and_only_as_many_as_it_must(nights, copy):
    size = sum(path.stat().st_size for path in files(copy) - {copy / "history.html"})
    gc(copy, "--max-size", f"{size - 100}B")
    assert remaining(copy) == [run.id for run in nights.runs[1:]]


def test_the_latest_run_and_its_baseline_stay(nights, copy):
    first, _, last = nights.runs
    edit_header(copy, last, lambda header: header["sweep"].update(baseline=first.id))
    assert "latest run and its baseline stay" in gc(copy, "--max-size", "0")
    assert remaining(copy) == [first.id, last.id]


def test_entries_stay_while_a_run_is_going(copy):
    start_afresh(open_store(copy), Request(file="demo")).create_run(open_store(copy), None)
    assert "still going" in gc(copy, "--older-than", "0d")
    assert len(list((copy / "export").iterdir())) == 2


@pytest.mark.parametrize(("age", "is_live"), [(timedelta(0), True), (timedelta(minutes=3), False)])
def test_a_run_in_another_container_is_going_for_as_long_as_it_renews_its_lease(copy, age, is_live):
    run = start_afresh(open_store(copy), Request(file="demo")).create_run(open_store(copy), None)

    def elsewhere(header):
        header["owner"].update(namespace="another", created=0)
        header.update(started="2020-01-01T00:00:00Z")

    edit_header(copy, run, elsewhere)
    (copy / run.folder / "lease").write_text((datetime.now(UTC) - age).isoformat())
    assert ("still going" in gc(copy, "--older-than", "0d")) == is_live


def test_a_run_renews_its_lease(copy, monkeypatch):
    monkeypatch.setattr(leases, "_RENEW_SECONDS", 0.01)
    run = start_afresh(open_store(copy), Request(file="demo")).create_run(open_store(copy), None)
    first = (copy / run.folder / "lease").read_text()
    with run.being_worked_on():
        wait_until(lambda: (copy / run.folder / "lease").read_text() > first)
    assert run.is_live() is False


def test_a_damaged_header_keeps_its_runs_entries_until_that_is_too_old(nights, copy):
    (copy / "runs" / nights.runs[1].id / "run.json").write_text("{damaged")
    (copy / "lock").unlink()
    assert "Would remove 0 run(s) and 0 stored" in gc(copy, "--dry-run")
    # It has written nothing, so it would work on a store that is read-only.
    assert not (copy / "lock").exists()
    gc(copy, "--older-than", "0d")
    assert remaining(copy) == [nights.runs[2].id]


def test_a_flipped_bit_in_a_cells_record_is_noticed(nights, copy):
    record = copy / "runs" / nights.runs[2].id / "cells/0.json"
    record.write_text(record.read_text().replace('"pass"', '"gap"'))
    with pytest.raises(opgap.OpgapError, match=r"0\.json is damaged"):
        opgap.open_run(store=copy)


@pytest.mark.parametrize(
    "arguments", [("--older-than", "30"), ("--older-than", "3m"), ("--max-size", "1,5GB")]
)
def test_an_ambiguous_amount_is_refused(copy, arguments):
    result = opgap_command("gc", *arguments, "--store", copy)
    assert (result.returncode, "a number and a unit" in result.stderr) == (2, True)


def test_the_last_whole_run_outlives_a_partial_one_and_damage_stops_nothing(nights, copy):
    first, whole, partial = nights.runs
    edit_header(copy, partial, lambda header: header["request"].update(targets=["xnnpack-fp32"]))
    (copy / "runs" / first.id / "cells/0.json").write_text("{damaged")
    gc(copy, "--older-than", "0d")
    assert remaining(copy) == [whole.id, partial.id]
