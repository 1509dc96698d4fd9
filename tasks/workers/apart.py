"""Within a job, runs calls in a process that may die, and stays warm while it does not."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from typing_extensions import Self

from opgap.tasks.workers.messages import dumps

ResultT = TypeVar("ResultT")


class Died(Exception):
    """The process was killed by a signal, or did not answer."""


class Apart:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._pid = seconds, 0
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.end()
        self._log.close()

    @property
    def output(self) -> str:
        """Of the last call."""
        self._log.seek(0)
        return self._log.read()

    def __call__(self, call: Callable[[], ResultT]) -> ResultT:
        """The call and its result are pickled."""
        self._log.truncate(0)
        if not self._pid:
            self._start()
        try:
            self._channel.send_bytes(dumps(call))
            if not self._channel.poll(self._seconds):
                self.end()
                raise Died(f"No answer in {self._seconds:g} s")
            result, error = pickle.loads(self._channel.recv_bytes())
        except (EOFError, OSError):
            code = self.end()
            raise Died(signal.Signals(-code).name if code < 0 else f"Exit status {code}") from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def end(self) -> int:
        """The next call gets a new process. Returns the old one's exit code."""
        pid, self._pid = self._pid, 0
        if not pid:
            return 0
        self._channel.close()
        os.kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _start(self) -> None:
        self._channel, theirs = multiprocessing.Pipe()
        if pid := os.fork():
            self._pid = pid
            theirs.close()
            return
        try:
            self._channel.close()
            faulthandler.disable()
            for stream in (1, 2):
                os.dup2(self._log.fileno(), stream)
            self._serve(theirs)
        finally:
            os._exit(0)

    def _serve(self, channel: Connection) -> None:
        while True:
            call = pickle.loads(channel.recv_bytes())
            try:
                answer: object = call(), None
            except Exception as error:
                traceback.print_exc()
                answer = None, error
            sys.stdout.flush()
            channel.send_bytes(dumps(answer))
