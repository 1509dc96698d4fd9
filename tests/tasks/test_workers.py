from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from opgap.artifacts.runs import RunFolder
from opgap.artifacts.store import Store
from opgap.tasks.context import RunContext, StageFailed
from opgap.tasks.workers.messages import Limits
from opgap.tasks.workers.pool import POOL
from tests.helpers import is_alive, wait_until


def call(folder, job, *arguments, seconds=120, gigabytes=8):
    run = RunFolder(Store.at(folder), folder.name)
    context = RunContext(run, Limits(seconds, int(gigabytes * 2**30)), workers=2)
    return context.run_job(job, f"tests.tasks.jobs:{job}", object, *arguments)


def test_each_job_gets_a_fresh_single_threaded_process_with_the_imports_done(tmp_path, monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT")
    assert [call(tmp_path, "state") for _ in range(2)] == [(False, 1, "", True)] * 2


@pytest.mark.parametrize(
    ("how", "limits", "reason"),
    [
        ("segfault", {}, "SIGSEGV"),
        ("abort", {}, "SIGABRT"),
        ("exit", {}, "status 3"),
        ("raise", {}, "ValueError: bad padding"),
        ("hang", {"seconds": 2}, "no answer in 2 s"),
        ("hoard", {"gigabytes": 1.5}, "memory limit of 1.5 GB"),
    ],
)
def test_a_death_is_a_failure_with_its_cause_and_the_end_of_the_log(
    tmp_path, capfd, how, limits, reason
):
    with pytest.raises(StageFailed, match=reason) as raised:
        call(tmp_path, "die", how, **limits)
    assert raised.value.message.endswith("last words from C++")
    assert "last words from C++" in Path(raised.value.log).read_text()
    assert not raised.value.is_environmental
    assert Store.at(tmp_path).names("drafts") == []
    assert capfd.readouterr() == ("", "")


def test_cancelling_ends_the_worker_and_what_it_started(tmp_path):
    pid_file = tmp_path / "pids"
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(call, tmp_path, "hang_with_child", str(pid_file))
        pids = wait_until(lambda: pid_file.exists() and pid_file.read_text().split())
        processes = [psutil.Process(int(pid)) for pid in pids]
        POOL.cancel(tmp_path.name)
        assert "stopped" in str(job.exception())
    wait_until(lambda: not any(map(is_alive, processes)), seconds=20)
