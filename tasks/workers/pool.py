"""The flow's side of the workers: starts them in each environment, and sends them jobs."""

import contextlib
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from opgap.artifacts.files import PROGRESS_VARIABLE
from opgap.tasks.workers.messages import (
    INTERRUPTIBLE,
    SHARED_VARIABLE,
    SINGLE_THREADED,
    Blame,
    JobRequest,
    Limits,
    Reply,
    dumps,
)
from opgap.tasks.workers.starters import Forker, Spawner, may_fork
from opgap.tasks.workers.toolchain import Toolchain

_TELL_EVERY_SECONDS = 30
# Each large tensor gets fresh memory, and to fault that in by small pages costs more than its math.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_QUIET_AND_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Its allocator would otherwise keep a background thread in the fork server.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


class Job:
    """The flow's end of one job. Its worker is killed when this closes."""

    def __init__(self, owner: str, describe_loss: Callable[[], Reply]) -> None:
        self.owner, self._describe_loss = owner, describe_loss
        self.socket, self.workers_end = socket.socketpair()
        self.folder = tempfile.mkdtemp(prefix="opgap-job-")
        self.is_paused = False

    @property
    def progress_file(self) -> Path:
        return Path(self.folder, "progress.txt")

    def send(self, message: object, tell: Callable[[str], object] = str) -> Reply:
        """Waits for the next reply: to the request, or to what a paused job is resumed with."""
        self.is_paused, start = False, time.monotonic()
        try:
            with Connection(os.dup(self.socket.fileno())) as channel:
                channel.send(message)
                while not channel.poll(_TELL_EVERY_SECONDS):
                    said = self.progress_file.read_text() if self.progress_file.exists() else ""
                    tell(f"{time.monotonic() - start:.0f} s so far{', at ' * bool(said)}{said}")
                reply: Reply = channel.recv()
            self.is_paused = reply.is_paused
            return reply
        except (EOFError, OSError):
            return self._describe_loss()
        finally:
            if not self.is_paused:
                self.close()

    def close(self) -> None:
        self.is_paused = False
        self.socket.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class WorkerPool:
    """Runs each job in a fresh process. Without a toolchain, in opgap's own environment."""

    def __init__(self, warm_up: str, default_environment: Callable[[], dict[str, str]]) -> None:
        self._warm_up, self._default_environment = warm_up, default_environment
        self._lock = threading.Lock()
        self._starters: dict[object, Spawner] = {}
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()
        self._cancelled: set[str] = set()

    def start(
        self,
        *imports: str,
        toolchain: Toolchain | None = None,
        is_light: bool = False,
        shared: Sequence[str] = (),
    ) -> Spawner:
        """Starts the imports in the background. A fork server that has died is replaced.

        With `shared`, its first job has only those imports, and as many threads as the user wants.
        """
        toolchain, kind = toolchain or Toolchain.own(), Forker if may_fork() else Spawner
        warm_up = "" if is_light else self._warm_up
        key = kind, warm_up, toolchain.python, toolchain.added, toolchain.is_own or toolchain.digest
        with self._lock:
            if key not in self._starters or not self._starters[key].is_alive:
                variables = self._environment(toolchain, {} if shared else SINGLE_THREADED)
                variables[SHARED_VARIABLE] = " ".join(shared)
                self._starters[key] = kind(toolchain, variables, warm_up, *imports)
            return self._starters[key]

    def warm_up(self, toolchain: Toolchain | None = None) -> None:
        """Has the fork server lower a model once. A night that lowers nothing is spared that."""
        with contextlib.suppress(OSError):
            self.start(toolchain=toolchain).warm_up()

    def run(
        self,
        function: str,
        arguments: tuple[object, ...],
        limits: Limits,
        owner: str = "",
        warms_up: bool = False,
        folder: Path | None = None,
        toolchain: Toolchain | None = None,
        tell: Callable[[str], object] = str,
        is_light: bool = False,
    ) -> tuple[Reply, Job]:
        """Waits for the job. `owner` names a group of jobs that can be cancelled together.

        If it `warms_up`, the fork server does so beside the job. One that `is_light` needs no
        torch, and so does not wait for those imports.
        """
        toolchain = toolchain or Toolchain.own()
        starter = self.start(toolchain=toolchain, is_light=is_light)
        job = Job(owner, partial(self._describe_loss, owner, starter))
        with self._lock:
            self._jobs.add(job)
        # If no supervisor gets the other end, the job finds its channel closed.
        with job.workers_end, contextlib.suppress(OSError):
            if not self.is_cancelled(owner):
                starter.hand_over(job.workers_end, job.socket)
        if warms_up:
            self.warm_up(toolchain)
        request = JobRequest(
            function=function,
            arguments=dumps(arguments),
            limits=limits,
            folder=job.folder,
            working_folder=str(folder if folder and folder.is_dir() else Path.cwd()),
            environment=self._environment(toolchain, SINGLE_THREADED)
            | starter.input_variable
            | {PROGRESS_VARIABLE: str(job.progress_file)},
            import_path=[entry for entry in sys.path if entry and toolchain.is_own],
        )
        reply = job.send(request, tell)
        return reply if reply.has_started else _explained(reply, toolchain), job

    def cancel(self, owner: str) -> None:
        """Ends an owner's jobs, now and later. A worker is killed when its channel closes."""
        with self._lock:
            self._cancelled.add(owner)
            for job in [job for job in self._jobs if self.is_cancelled(job.owner)]:
                # A script's last words still have to come back.
                is_script = Path(job.folder, INTERRUPTIBLE).exists()
                with contextlib.suppress(OSError):
                    job.socket.shutdown(socket.SHUT_WR if is_script else socket.SHUT_RDWR)

    def folder_of(self, owner: str) -> Path | None:
        with self._lock:
            return next((Path(job.folder) for job in self._jobs if job.owner == owner), None)

    def is_cancelled(self, owner: str) -> bool:
        """An owner named A/B is a part of A."""
        return owner in self._cancelled or owner.partition("/")[0] in self._cancelled

    def close(self) -> None:
        with self._lock:
            while self._starters:
                self._starters.popitem()[1].close()

    def _environment(self, toolchain: Toolchain, threads: dict[str, str]) -> dict[str, str]:
        return {
            **_HUGE_PAGES,
            **self._default_environment(),
            **os.environ,
            **toolchain.variables(),
            **_QUIET_AND_OFFLINE,
            **threads,
            # A simulation turns threads on, which must not spin while the machine is busy.
            "OMP_WAIT_POLICY": "passive",
        }

    def _describe_loss(self, owner: str, starter: Spawner) -> Reply:
        if self.is_cancelled(owner):
            return Reply(failure="The run was stopped.", blame=Blame.MACHINE)
        has_started, failure = (
            not starter.has_crashed,
            "The worker process was lost before it answered.",
        )
        return Reply(
            failure=failure, blame=Blame.CHANCE, output=starter.output(), has_started=has_started
        )


def _explained(reply: Reply, toolchain: Toolchain) -> Reply:
    said = reply.failure if reply.traceback else " ".join(reply.output.splitlines()[-1:])
    why = f"The workers do not start in {toolchain.python}: {said or 'a library crashed'}"
    return replace(reply, failure=toolchain.misfit or why, blame=Blame.SET_UP, is_explained=True)
