"""What a stage's task needs: the run that it belongs to, and a way to run jobs in workers."""

import functools
import logging
import pickle
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from opgap.artifacts.results import Exported
from opgap.artifacts.runs import RunFolder
from opgap.artifacts.searches import Diagnosis
from opgap.artifacts.store import Store, StoredT
from opgap.configs.errors import OpgapError
from opgap.configs.sweep import Sweep, TapPolicy
from opgap.tasks.workers.failures import blame_for, describe
from opgap.tasks.workers.messages import Blame, Limits, Reply
from opgap.tasks.workers.pool import POOL
from opgap.tasks.workers.resources import GIGABYTE, default_worker_count, expected_job_bytes
from opgap.tasks.workers.slots import Slots

ResultT = TypeVar("ResultT")
_LOG_END_LINES = 8
RUNTIME_SAYS = "\nThe failure itself:\n"
_LONGEST_LOG_LINE = 300
_ROUTINE = re.compile(r"Resetting threadpool")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class StageFailed(OpgapError):
    """A job raised, crashed, or was stopped."""

    def __init__(
        self,
        message: str,
        log: str | None = None,
        blame: Blame = Blame.JOB,
        diagnosis: Diagnosis | None = None,
    ) -> None:
        super().__init__(message, log, blame, diagnosis)
        self.message, self.log, self.blame, self.diagnosis = message, log, blame, diagnosis

    def __str__(self) -> str:
        return self.message

    @property
    def original(self) -> str:
        """The message without what a diagnosis put before it."""
        return self.message.rpartition(RUNTIME_SAYS)[2]

    @property
    def summary(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def is_environmental(self) -> bool:
        """It says nothing about the program that the job was given."""
        return self.blame not in (Blame.JOB, Blame.LIMIT, Blame.SETTING)

    @property
    def is_the_programs(self) -> bool:
        """The backend raised or died, which a smaller program may show too."""
        return self.blame is Blame.JOB


def as_stage_failure(error: Exception) -> StageFailed:
    return (
        error
        if isinstance(error, StageFailed)
        else StageFailed(describe(error), None, blame_for(error))
    )


def attempt(step: Callable[[], ResultT]) -> tuple[ResultT | None, str | None]:
    """For a step that a cell can do without: its result, or else why it failed."""
    try:
        return step(), None
    except StageFailed as failure:
        if failure.is_environmental:
            raise
        return None, failure.summary


@dataclass(frozen=True)
class RunContext:
    run: RunFolder
    limits: Limits
    workers: int
    search_seconds: float = 0.0
    taps: TapPolicy = "all"
    job_bytes: int = expected_job_bytes(0)
    peaks: list[int] = field(default_factory=list)
    """The peak resident memory of each job so far."""
    logger: logging.Logger | logging.LoggerAdapter[Any] = logging.getLogger("opgap")  # noqa: RUF009

    @classmethod
    def of(cls, run: RunFolder, sweep: Sweep) -> "RunContext":
        memory = int(sweep.memory_gb * GIGABYTE) if sweep.memory_gb else None
        workers = sweep.workers or default_worker_count()
        return cls(run, Limits(sweep.timeout_s, memory), workers, sweep.search_s, sweep.taps)

    def sized_for(self, exported: Exported | None) -> "RunContext":
        weight_bytes = exported.weight_bytes if exported else None
        return replace(self, job_bytes=expected_job_bytes(weight_bytes))

    @property
    def store(self) -> Store:
        return self.run.store

    def run_job(
        self, title: str, function: str, returns: type[ResultT], *arguments: Any
    ) -> ResultT:
        """Calls `function(store, *arguments)` in a worker, and keeps what it printed as a log."""
        return self._result(title, self._call(function, arguments), returns)

    def build_once(
        self,
        entry: str,
        title: str,
        function: str,
        returns: type[StoredT],
        *arguments: Any,
        sequel: str | None = None,
    ) -> tuple[StoredT, bool]:
        """The entry, and whether the store already had it. If not, a job builds it.

        With a `sequel`, the job hands the entry over and goes on to build that one, in the
        background. Asking for the sequel then waits for it.
        """
        if started := _take_sequel(self.run, entry):
            return self._result(title, started.result(), returns), False
        if known := self.store.find(entry, returns):
            self.logger.info("%s: reused %s", title, entry)
            return known, True
        POOL.warm_up()
        if sequel is None:
            return self.run_job(title, function, returns, entry, *arguments), False
        reply = self._call_with_sequel(function, (entry, *arguments, sequel), sequel)
        return self._result(title, reply, returns), False

    def _call(
        self,
        function: str,
        arguments: tuple[Any, ...],
        on_interim: Callable[[Reply], None] = lambda reply: None,
    ) -> Reply:
        with _slots(self.workers).hold(self.job_bytes):
            return POOL.run(
                function, (self.store, *arguments), self.limits, self.run.id, on_interim
            )

    def _call_with_sequel(self, function: str, arguments: tuple[Any, ...], sequel: str) -> Reply:
        first: Future[Reply] = Future()
        second: Future[Reply] = Future()

        def call() -> None:
            try:
                reply = self._call(function, arguments, first.set_result)
                (second if first.done() else first).set_result(reply)
            except BaseException as error:
                (second if first.done() else first).set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        if first.result().is_interim:
            _SEQUELS[self.run, sequel].append(second)
        return first.result()

    def _result(self, title: str, reply: Reply, returns: type[ResultT]) -> ResultT:
        text = _TERMINAL_CODES.sub("", f"{reply.output}\n{reply.traceback}").strip()
        log = self.run.save_log(title, f"{text}\n") if text else None
        self.peaks.append(reply.peak_bytes)
        peak = f"peak memory {reply.peak_bytes >> 20} MB"
        self.logger.info(
            "%s: %s. %s",
            title,
            "its worker goes on" if reply.is_interim else peak,
            _end_of(reply, log),
        )
        if reply.result is None:
            raise StageFailed(_failure_message(reply), log, reply.blame)
        result = pickle.loads(reply.result)
        if not isinstance(result, returns):
            raise TypeError(f"{title} gave {type(result).__name__}, not {returns.__name__}")
        return result


_SEQUELS: dict[tuple[RunFolder, str], list[Future[Reply]]] = defaultdict(list)
"""The entries that workers are going on to build. Two targets may have one program."""


def _take_sequel(run: RunFolder, entry: str) -> Future[Reply] | None:
    try:
        return _SEQUELS.get((run, entry), []).pop()
    except IndexError:
        return None


@functools.cache
def _slots(workers: int) -> Slots:
    return Slots(workers)


def _failure_message(reply: Reply) -> str:
    end = _last_lines(reply.output)
    if reply.is_explained or not end:
        return reply.failure
    return f"{reply.failure}\nThe log ends with:\n{end}"


def _end_of(reply: Reply, log: str | None) -> str:
    return f"Log: {log}\n{_last_lines(reply.output)}" if log else "It printed nothing."


def _last_lines(output: str) -> str:
    lines = [
        line
        for line in _TERMINAL_CODES.sub("", output).splitlines()
        if line.strip() and not _ROUTINE.search(line)
    ]
    return "\n".join(f"  {line[:_LONGEST_LOG_LINE]}" for line in lines[-_LOG_END_LINES:])
