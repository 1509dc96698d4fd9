"""Watches one worker's time and memory, and says how it ended."""

import contextlib
import dataclasses
import math
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from opgap.tasks.workers import boot, worker
from opgap.tasks.workers.failures import DISK_FULL, tells_of_a_full_disk
from opgap.tasks.workers.messages import INTERRUPTIBLE, Blame, JobRequest, Reply, dumps
from opgap.tasks.workers.resources import GIGABYTE, default_memory_limit, own_bytes, peak_bytes_in

_CHECK_SECONDS = 0.05
_GRACE_SECONDS = 5
_MOST_OUTPUT_BYTES = 1 << 20
_FULL_BELOW_BYTES = 4 << 20
_STACK_LINES = 4


def fork_worker(
    request: JobRequest, channel: Connection, link: Connection, theirs: Connection
) -> int:
    if (pid := os.fork()) == 0:
        channel.close()
        link.close()
        worker.work(request, theirs)
    return pid


def spawn_worker(
    request: JobRequest, channel: Connection, link: Connection, theirs: Connection
) -> int:
    # Not through the link, which would block if the worker died or hung in its imports.
    (file := Path(request.folder, "request.pickle")).write_bytes(dumps(request))
    command = [*boot.command_for(worker.__name__), sys.argv[1], str(theirs.fileno()), str(file)]
    os.set_inheritable(theirs.fileno(), True)
    log = (
        os.POSIX_SPAWN_OPEN,
        1,
        f"{request.folder}/{worker.OUTPUT}",
        os.O_WRONLY | os.O_CREAT | os.O_APPEND,
        0o600,
    )
    actions: Any = [log, (os.POSIX_SPAWN_DUP2, 1, 2)]
    return os.posix_spawn(command[0], command, os.environ, file_actions=actions, setpgroup=0)


def supervise(channel: Connection, start_worker: Callable[..., int]) -> None:
    request: JobRequest = channel.recv()
    folder = Path(request.folder)
    # Kept open, since the pool removes the folder as soon as it cancels the job.
    with (folder / worker.DRAFTS).open("a+", encoding="utf-8") as drafts:
        reply = _reply_to(request, channel, start_worker)
        # A worker that was killed could not remove the entry that it was writing.
        for draft in drafts.read().splitlines():
            shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
    channel.send(reply)


def _reply_to(request: JobRequest, channel: Connection, start_worker: Callable[..., int]) -> Reply:
    folder = Path(request.folder)
    # Its end also wakes the supervisor as soon as the worker exits.
    link, theirs = multiprocessing.Pipe()
    pid = start_worker(request, channel, link, theirs)
    theirs.close()
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    disks = _Disks(request)
    stopped_for = _watch(pid, link, channel, request, disks)
    if stopped_for and (folder / INTERRUPTIBLE).exists():
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGINT)
            wait([link], _GRACE_SECONDS)
    # The whole group, so that a compiler that the backend started goes too.
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    _, status, usage = os.wait4(pid, 0)
    reply = dataclasses.replace(
        _outcome(folder, os.waitstatus_to_exitcode(status), stopped_for),
        output=_read_end(folder / worker.OUTPUT),
        peak_bytes=peak_bytes_in(usage),
    )
    if reply.result is None and reply.blame in (Blame.JOB, Blame.OWN):
        # A worker makes this file once its imports are done.
        has_started = reply.has_started and (folder / worker.STACK).exists()
        reply = dataclasses.replace(reply, has_started=has_started)
        reply = disks.reconsider(reply)
    return reply


class _Disks:
    """A compiler that cannot write may say nothing of why, and its files are gone afterwards."""

    def __init__(self, request: JobRequest) -> None:
        self._scratch, self._least_free = Path(request.folder), math.inf

    def look(self) -> None:
        drafts = _read_end(self._scratch / worker.DRAFTS).splitlines()
        for folder in (self._scratch, *(Path(it).parent for it in drafts[-1:])):
            with contextlib.suppress(OSError):
                self._least_free = min(self._least_free, shutil.disk_usage(folder).free)

    def reconsider(self, reply: Reply) -> Reply:
        self.look()
        if self._least_free > _FULL_BELOW_BYTES and not tells_of_a_full_disk(reply.output):
            return reply
        failure = f"{DISK_FULL} That is the likely cause of this:\n{reply.failure}"
        return dataclasses.replace(reply, failure=failure, blame=Blame.MACHINE, has_started=True)


def _watch(
    pid: int, link: Connection, channel: Connection, request: JobRequest, disks: _Disks
) -> str | None:
    """Returns when the worker has ended, or with the reason to end it."""
    process, limits = psutil.Process(pid), request.limits
    most_bytes = limits.memory_bytes or default_memory_limit()
    deadline = time.monotonic() + limits.seconds
    while process.status() != psutil.STATUS_ZOMBIE:
        ready = wait([channel, link], _CHECK_SECONDS)
        disks.look()
        if channel in ready:
            return "The job was cancelled."
        if ready and _wait_out_pause(link, channel, Path(request.folder)):
            deadline = time.monotonic() + limits.seconds
        if time.monotonic() > deadline:
            return (
                f"The worker gave no answer in {limits.seconds:g} s and was killed (SIGKILL)."
                " If it is slow and not stuck, raise 'timeout_s' in the sweep file."
            )
        with contextlib.suppress(psutil.Error):
            if own_bytes(process) > most_bytes:
                return (
                    f"The worker passed its memory limit of {most_bytes / GIGABYTE:.1f} GB"
                    " and was killed (SIGKILL). If it needs more, raise 'memory_gb' in the sweep"
                    " file."
                )
    return None


def _wait_out_pause(link: Connection, channel: Connection, folder: Path) -> bool:
    """False if the worker is exiting instead, or the job is cancelled meanwhile."""
    try:
        result = link.recv_bytes()
        channel.send(Reply(result, output=_read_end(folder / worker.OUTPUT), is_paused=True))
        link.send_bytes(channel.recv_bytes())
    except (EOFError, OSError):
        time.sleep(_CHECK_SECONDS / 10)
        return False
    return True


def _outcome(folder: Path, exit_code: int, stopped_for: str | None) -> Reply:
    if stopped_for:
        return Reply(failure=stopped_for, blame=Blame.LIMIT)
    if exit_code >= 0:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            reply: Reply = pickle.loads((folder / worker.REPLY).read_bytes())
            return reply
        return Reply(failure=f"The worker exited with status {exit_code} before it answered.")
    number = -exit_code
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    failure = f"The worker was killed by {name} ({signal.strsignal(number)})."
    if number in (signal.SIGKILL, signal.SIGTERM):
        hint = "It came from outside, as when the machine runs out of memory."
        return Reply(failure=f"{failure} {hint}", blame=Blame.CHANCE)
    stack = _read_end(folder / worker.STACK)
    frames = [line for line in stack.splitlines() if line.startswith("  File")][:_STACK_LINES]
    return Reply(failure="\n".join([failure, *frames]), traceback=stack)


def _read_end(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MOST_OUTPUT_BYTES))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


if __name__ == "__main__":
    # With no fork server, standard input is the job's channel.
    job_channel = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(EOFError, BrokenPipeError, FileNotFoundError):
        supervise(job_channel, spawn_worker)
