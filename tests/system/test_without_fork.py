"""Workers as they start on macOS. Each job imports torch, so these are few and small."""

import os
import sys
from pathlib import Path

import pytest

from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.opening import open_store
from opgap.flows.starting import Launch
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.own.task import run_script
from opgap.tasks.stages.work import Work
from opgap.tasks.workers.starters import may_fork
from tests.helpers import ROOT, essence

pytestmark = pytest.mark.system
NO_FORK = "import os\ndef fork():\n    raise SystemExit('it forked')\nos.fork = fork\n"


@pytest.fixture(autouse=True)
def spawning(monkeypatch, tmp_path_factory):
    (folder := tmp_path_factory.getbasetemp() / "no-fork").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(NO_FORK)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("OPGAP_WORKERS", "spawn")


def test_a_model_gets_the_same_result(sweep, monkeypatch, tmp_path):
    cell = ["tests.models.cases:fractional_resize"], ["xnnpack-int8"]
    (spawned,) = sweep(*cell, store=tmp_path / "spawned").cells
    monkeypatch.undo()
    (forked,) = sweep(*cell, store=tmp_path / "forked").cells
    assert (spawned.verdict, essence(spawned)) == ("gap", essence(forked))
    assert Path(spawned.files.program).read_bytes() == Path(forked.files.program).read_bytes()


def test_a_script_is_recorded_alike(monkeypatch, tmp_path):
    """Its later stages are those of a model, and an entry is named after all that it holds."""

    def recorded(name):
        (store := open_store(tmp_path / name)).prepare()
        start = Launch.of(script=[str(ROOT / "tests/scripts/external.py")]).start(store)
        context = RunContext.of(start.create_run(store, None), start.sweep)
        return run_script(Work(context, "export", (*start.sweep.cells(),), Progress())).result

    spawned = recorded("spawned")
    monkeypatch.undo()
    assert (spawned, spawned.own.has_data) == (recorded("forked"), True)


def test_a_crash_and_a_time_limit_end_only_their_job(tmp_path):
    from tests.tasks.workers.test_workers import call

    with pytest.raises(StageFailed, match="SIGSEGV"):
        call(tmp_path, "die", "segfault")
    with pytest.raises(StageFailed, match="no answer in 1 s"):
        call(tmp_path, "state", seconds=1)


def test_that_is_the_way_on_macos(monkeypatch):
    monkeypatch.delenv("OPGAP_WORKERS")
    assert may_fork()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not may_fork()
