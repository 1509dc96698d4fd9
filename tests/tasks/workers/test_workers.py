import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.pool import POOL
from opgap.tasks.workers.messages import Limits
from opgap.tasks.workers.slots import Slots
from tests.helpers import is_alive, wait_until


def call(folder, job, *arguments, seconds=120, gigabytes=8):
    run = RunFolder(open_store(folder), folder.name)
    context = RunContext(run, Limits(seconds, int(gigabytes * 2**30)), workers=2)
    return context.run_job(job, f"tests.tasks.workers.jobs:{job}", run.store, *arguments)


def test_each_job_gets_a_fresh_single_threaded_process_with_the_imports_done(tmp_path, monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT")
    assert [call(tmp_path, "state") for _ in range(2)] == [(False, 1, "", True)] * 2


def test_a_worker_that_goes_on_does_the_next_job_and_no_other(tmp_path):
    run, jobs = RunFolder(open_store(tmp_path), tmp_path.name), "tests.tasks.workers.jobs"
    context = RunContext(run, Limits(120, None), workers=2, worker=Handover())
    first = context.run_job("first", f"{jobs}:staying", run.store)
    later = [context.run_job("later", f"{jobs}:state", run.store) for _ in range(2)]
    assert [has_been_used for has_been_used, *_ in (first, *later)] == [False, True, False]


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
    assert open_store(tmp_path).names("drafts") == []
    assert capfd.readouterr() == ("", "")


def test_a_death_leaves_no_lock_that_stops_later_workers(tmp_path):
    POOL.warm_up()
    with pytest.raises(StageFailed, match="SIGABRT"):
        call(tmp_path, "die_holding_tqdms_lock")
    assert call(tmp_path, "run_a_graph", seconds=30) == (2, [])


def test_mapped_weights_do_not_count_towards_the_memory_limit(tmp_path):
    (file := tmp_path / "weights").write_bytes(bytes(32 << 20))
    assert call(tmp_path, "read_mapped", file, 64, gigabytes=1.5) == 2 << 30


def test_cancelling_ends_the_worker_and_what_it_started_and_removes_its_draft(tmp_path):
    pid_file = tmp_path / "pids"
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(call, tmp_path, "hang_with_child", str(pid_file))
        pids = wait_until(lambda: pid_file.exists() and pid_file.read_text().split())
        processes = [psutil.Process(int(pid)) for pid in pids]
        POOL.cancel(tmp_path.name)
        assert "stopped" in str(job.exception())
    wait_until(lambda: not any(map(is_alive, processes)), seconds=20)
    wait_until(lambda: open_store(tmp_path).names("drafts") == [])


@pytest.mark.parametrize("dies", [False, True])
def test_a_paused_job_holds_no_slot_and_goes_on_with_what_it_is_resumed_with(tmp_path, dies):
    context = RunContext(RunFolder(open_store(tmp_path), "run"), Limits(120, None), workers=1)
    job = "tests.tasks.workers.jobs:two_entries"
    one, other = (replace(context, worker=Handover()) for _ in "ab")
    assert [it.run_job("first", job, None, dies) for it in (one, other)] == ["first", "first"]
    for waiting, word in ((other, "this"), (one, "that")):
        assert waiting.worker.is_waiting
        if dies:
            with pytest.raises(StageFailed, match="SIGABRT"):
                waiting.run_job("second", job, word)
        else:
            assert waiting.run_job("second", job, word) == f"then {word}"
        assert not waiting.worker.is_waiting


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


def test_a_job_that_is_timed_waits_for_the_others_and_they_for_it():
    slots, events = Slots(2, lambda: 100), []

    def job(name, alone):
        with slots.hold(1, alone):
            events.append(name)
            wait_until(lambda: name != "timed" or slots._waiting)
            events.append(f"{name} ends")

    with ThreadPoolExecutor(2) as threads, slots.hold(1):
        for count, (name, alone) in enumerate([("timed", True), ("later", False)], 1):
            threads.submit(job, name, alone)
            wait_until(lambda count=count: len(slots._waiting) == count)
        events.append("first ends")
    assert events == ["first ends", "timed", "timed ends", "later", "later ends"]
