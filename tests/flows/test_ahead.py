"""The stages that begin while a script still runs."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from opgap.artifacts.runs.pruning import plan_pruning
from opgap.artifacts.store.local import BLOBS
from opgap.artifacts.store.opening import open_store
from opgap.tasks.stages.context import RunContext
from opgap.tasks.workers.starters import may_fork
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(not may_fork(), reason="Only forks are quick enough to gain.")


@pytest.fixture
def check(sweep):
    def check(how, store, is_ahead):
        arguments = [how, *[str(store)] * is_ahead]
        script = {"script": str(ROOT / "tests/scripts/dawdling.py"), "args": arguments}
        (cell,) = sweep([script], [], store=store, workers=1 + is_ahead).cells
        assert cell.verdict == "pass", cell.error
        return cell

    return check


def findings(cell):
    tables = [pq.read_table(it).to_pylist() for it in (cell.files.plan, cell.files.gaps)]
    return cell.stages, cell.partitions, Path(cell.files.program).read_bytes(), repr(tables)


def unused_entries(store):
    folders = plan_pruning(open_store(store), None, None).folders
    return [it for it in folders if not it.startswith(BLOBS)]


@pytest.mark.parametrize(("how", "partitions"), [("quantized", 1), ("delegating again", 2)])
def test_they_find_what_they_would_after_it_and_leave_nothing_behind(
    check, tmp_path, how, partitions
):
    ahead, after = (check(how, tmp_path / str(it), is_ahead=it) for it in (True, False))
    assert (ahead.partitions, ahead.taps_faithful) == (partitions, True)
    assert findings(ahead) == findings(after)
    assert unused_entries(tmp_path / "True") == []


def test_their_work_is_done_once_and_a_later_run_reuses_it(check, tmp_path, monkeypatch):
    jobs, send = [], RunContext.send_job

    def noting(context, title, function, *arguments):
        jobs.append(function.rpartition(":")[2])
        return send(context, title, function, *arguments)

    monkeypatch.setattr(RunContext, "send_job", noting)
    slow = "resolve_handles", "partition", "build_tapped"
    first = check("quantized", tmp_path / "store", is_ahead=True)
    assert (first.stages["handles"], first.stages["partition"]) == ("ran", "ran")
    again = check("quantized", tmp_path / "store", is_ahead=False)
    assert (again.stages["handles"], again.stages["partition"]) == ("cached", "cached")
    assert [it for it in jobs if it in slow] == [*slow]
