"""Workers as they start on macOS. Each job imports torch, so these are few and small."""

import os
import sys
from pathlib import Path

import pytest

from opgap.tasks.stages.failure import StageFailed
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


def test_a_model_and_a_script_get_the_same_result(sweep, monkeypatch, tmp_path):
    models = [
        "tests.models.cases:fractional_resize",
        {"script": str(ROOT / "tests/scripts/external.py")},
    ]
    spawned = sweep(models, ["xnnpack-int8"], store=tmp_path / "spawned").cells
    monkeypatch.undo()
    forked = sweep(models, ["xnnpack-int8"], store=tmp_path / "forked").cells
    assert [it.verdict for it in spawned] == ["gap", "pass"]
    assert [*map(essence, spawned)] == [*map(essence, forked)]
    programs = [Path(it.files.program).read_bytes() for it in (*spawned, *forked)]
    assert programs[:2] == programs[2:]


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
