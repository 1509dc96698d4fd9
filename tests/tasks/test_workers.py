import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from opgap.artifacts.runs import RunFolder
from opgap.artifacts.store import Store, Stored
from opgap.tasks.context import RunContext, StageFailed
from opgap.tasks.workers.messages import Limits
from opgap.tasks.workers.pool import POOL
from opgap.tasks.workers.slots import Slots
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


@pytest.mark.parametrize("dies", [False, True])
def test_a_job_hands_over_one_entry_and_answers_for_the_next_later(tmp_path, dies):
    context = RunContext(RunFolder(Store.at(tmp_path), "run"), Limits(120, None), workers=2)
    job, arguments = "tests.tasks.jobs:two_entries", (str(tmp_path / "go"), dies)
    first = context.build_once("a/1", "first", job, Stored, *arguments, sequel="b/2")
    assert first == (Stored(entry="a/1"), False)
    (tmp_path / "go").touch()
    if dies:
        with pytest.raises(StageFailed, match="SIGABRT"):
            context.build_once("b/2", "second", "no.such:job", Stored)
    else:
        assert context.build_once("b/2", "second", "no.such:job", Stored)[0].entry == "b/2"


@pytest.mark.parametrize(
    ("cores", "free", "needs", "most"),
    [(3, 100, [10] * 6, 3), (6, 25, [10] * 6, 2), (6, 5, [10] * 3, 1)],
    ids=["cores", "memory", "too large alone"],
)
def test_jobs_at_once_follow_the_cores_and_the_free_memory(cores, free, needs, most):
    slots, inside, counts, release = Slots(cores, lambda: free), [], [], threading.Event()

    def job(need):
        with slots.hold(need):
            inside.append(need)
            counts.append(len(inside))
            release.wait()
            inside.pop()

    with ThreadPoolExecutor(len(needs)) as threads:
        threads.map(job, needs)
        try:
            wait_until(
                lambda: len(inside) + len(slots._waiting) == len(needs) and len(inside) >= most
            )
        finally:
            release.set()
    assert (max(counts), len(counts)) == (most, len(needs))
