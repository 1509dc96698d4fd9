"""The flow's side of the workers: starts the fork server, and sends it jobs."""

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

from opgap.tasks.workers.messages import JOB, WARM_UP, Blame, JobRequest, Limits, Reply

# One thread everywhere: a fork after threads have started can hang, and cells fill the cores.
_SINGLE_THREADED = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)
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

    def send(self, message: object) -> Reply:
        """Waits for the next reply: to the request, or to what a paused job is resumed with."""
        self.is_paused = False
        try:
            with Connection(os.dup(self.socket.fileno())) as channel:
                channel.send(message)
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
    """Runs each job in a fresh fork of a process that has paid for the imports."""

    def __init__(self, warm_up: str, default_environment: Callable[[], dict[str, str]]) -> None:
        self._warm_up, self._default_environment = warm_up, default_environment
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._server_log: IO[bytes] | None = None
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()
        self._cancelled: set[str] = set()
        self._is_warm = False

    def start(self, *imports: str) -> None:
        """Starts the imports in the background. A fork server that has died is replaced."""
        # -P: the user's folder must not shadow what torch imports.
        python = sys.executable, "-P", "-m", "opgap.tasks.workers.fork_server"
        with self._lock:
            if self._server is not None and self._server.poll() is None:
                return
            self._release()
            self._control, theirs = socket.socketpair()
            self._server_log = tempfile.TemporaryFile()  # noqa: SIM115
            with theirs:
                self._server = subprocess.Popen(
                    [*python, self._warm_up, *imports],
                    stdin=theirs.fileno(),
                    stdout=self._server_log,
                    stderr=subprocess.STDOUT,
                    env=self._environment(),
                    start_new_session=True,
                )

    def warm_up(self) -> None:
        """Has the fork server lower a model once. A night that lowers nothing is spared that."""
        self.start()
        with self._lock, contextlib.suppress(OSError):
            if self._control is not None and not self._is_warm:
                self._is_warm = True
                self._control.send(WARM_UP)

    def run(
        self,
        function: str,
        arguments: tuple[object, ...],
        limits: Limits,
        owner: str = "",
        warms_up: bool = False,
        folder: Path | None = None,
    ) -> tuple[Reply, Job]:
        """Waits for the job. `owner` names a group of jobs that can be cancelled together.

        If it `warms_up`, the fork server does so beside the job.
        """
        self.start()
        job = Job(owner, partial(self._describe_loss, owner))
        # If the fork server does not get the other end, the job finds its channel closed.
        with self._lock, job.workers_end, contextlib.suppress(OSError):
            if self._control is not None and not self.is_cancelled(owner):
                socket.send_fds(self._control, [JOB], [job.workers_end.fileno()])
                self._jobs.add(job)
        if warms_up:
            self.warm_up()
        request = JobRequest(
            function=function,
            arguments=pickle.dumps(arguments),
            limits=limits,
            folder=job.folder,
            working_folder=str(folder if folder and folder.is_dir() else Path.cwd()),
            environment=self._environment(),
            import_path=[entry for entry in sys.path if entry],
        )
        return job.send(request), job

    def cancel(self, owner: str) -> None:
        """Ends an owner's jobs, now and later. A worker is killed when its channel closes."""
        with self._lock:
            self._cancelled.add(owner)
            for job in [job for job in self._jobs if self.is_cancelled(job.owner)]:
                with contextlib.suppress(OSError):
                    job.socket.shutdown(socket.SHUT_RDWR)

    def is_cancelled(self, owner: str) -> bool:
        """An owner named A/B is a part of A."""
        return owner in self._cancelled or owner.partition("/")[0] in self._cancelled

    def close(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        if self._server is not None:
            self._server.kill()
            self._server.wait()
        for resource in (self._control, self._server_log):
            if resource is not None:
                resource.close()
        self._server = self._control = self._server_log = None
        self._is_warm = False

    def _environment(self) -> dict[str, str]:
        return {
            **self._default_environment(),
            **os.environ,
            **_QUIET_AND_OFFLINE,
            **_SINGLE_THREADED,
            # A simulation turns threads on, which must not spin while the machine is busy.
            "OMP_WAIT_POLICY": "passive",
        }

    def _describe_loss(self, owner: str) -> Reply:
        with self._lock:
            if self.is_cancelled(owner):
                return Reply(failure="The run was stopped.", blame=Blame.MACHINE)
            log = os.pread(self._server_log.fileno(), 1 << 20, 0) if self._server_log else b""
        failure = "The worker process was lost before it answered."
        return Reply(failure=failure, blame=Blame.CHANCE, output=log.decode(errors="replace"))
