"""The flow's side of the workers: starts the fork server, and sends it jobs."""

import atexit
import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

from opgap.tasks.workers.messages import JOB, WARM_UP, Blame, Limits, Reply, Request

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


def worker_environment() -> dict[str, str]:
    # ExecuTorch downloads Qualcomm's SDK when QNN_SDK_ROOT is unset.
    return {"QNN_SDK_ROOT": "", **os.environ, **_QUIET_AND_OFFLINE, **_SINGLE_THREADED}


class WorkerPool:
    """Runs each job in a fresh fork of a process that has paid for the imports."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._server_log: IO[bytes] | None = None
        self._owners: dict[socket.socket, str] = {}
        self._cancelled: set[str] = set()
        self._is_warm = False

    def start(self) -> None:
        """Starts the imports in the background. A fork server that has died is replaced."""
        with self._lock:
            if self._server is not None and self._server.poll() is None:
                return
            self._release()
            self._control, theirs = socket.socketpair()
            self._server_log = tempfile.TemporaryFile()  # noqa: SIM115
            with theirs:
                self._server = subprocess.Popen(
                    # -P: the user's folder must not shadow what torch imports.
                    [sys.executable, "-P", "-m", "opgap.tasks.workers.fork_server"],
                    stdin=theirs.fileno(),
                    stdout=self._server_log,
                    stderr=subprocess.STDOUT,
                    env=worker_environment(),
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
        on_interim: Callable[[Reply], None] = lambda reply: None,
    ) -> Reply:
        """Waits for the job. `owner` names a group of jobs that can be cancelled together."""
        self.start()
        ours, theirs = socket.socketpair()
        folder = tempfile.mkdtemp(prefix="opgap-job-")
        request = Request(
            function=function,
            arguments=pickle.dumps(arguments),
            limits=limits,
            folder=folder,
            working_folder=str(Path.cwd()),
            environment=worker_environment(),
            import_path=[entry for entry in sys.path if entry],
        )
        try:
            with self._lock, theirs:
                if self._control is None or owner in self._cancelled:
                    raise BrokenPipeError
                socket.send_fds(self._control, [JOB], [theirs.fileno()])
                self._owners[ours] = owner
            with Connection(os.dup(ours.fileno())) as channel:
                channel.send(request)
                reply: Reply = channel.recv()
                if reply.is_interim:
                    on_interim(reply)
                    reply = channel.recv()
                return reply
        except (EOFError, OSError):
            if owner in self._cancelled:
                return Reply(failure="The run was stopped.", blame=Blame.MACHINE)
            failure = "The worker process was lost before it answered."
            return Reply(failure=failure, blame=Blame.CHANCE, output=self._read_server_log())
        finally:
            self._owners.pop(ours, None)
            ours.close()
            shutil.rmtree(folder, ignore_errors=True)

    def cancel(self, owner: str) -> None:
        """Ends an owner's jobs, now and later. A worker is killed when its channel closes."""
        with self._lock:
            self._cancelled.add(owner)
            for channel in [channel for channel, its in [*self._owners.items()] if its == owner]:
                with contextlib.suppress(OSError):
                    channel.shutdown(socket.SHUT_RDWR)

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

    def _read_server_log(self) -> str:
        with self._lock:
            if self._server_log is None:
                return ""
            return os.pread(self._server_log.fileno(), 1 << 20, 0).decode(errors="replace")


POOL = WorkerPool()
"""This process's pool. It stays warm from one sweep to the next."""
atexit.register(POOL.close)
