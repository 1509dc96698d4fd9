"""What a stage's task needs: the run that it belongs to, and a way to run jobs in workers."""

import functools
import logging
import pickle
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.local import Store
from opgap.artifacts.store.results import Exported
from opgap.configs.errors import OpgapError
from opgap.configs.secrets import secrets_in, without_secrets
from opgap.configs.sweep import Sweep, TapPolicy
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.pool import POOL
from opgap.tasks.workers.messages import Limits, Reply, dumps
from opgap.tasks.workers.resources import (
    GIGABYTE,
    default_worker_count,
    expected_job_bytes,
    free_memory,
)
from opgap.tasks.workers.slots import Slots
from opgap.tasks.workers.starters import may_fork
from opgap.tasks.workers.toolchain import Toolchain

_LOG_END_LINES = 8
_LONGEST_LOG_LINE = 300
_ROUTINE = re.compile(r"Resetting threadpool|cpuinfo_utils|FutureWarning: |return cls.__new__")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
SEARCH_LOG = logging.getLogger("opgap.searches")
"""Where a long search says how it is going, for a terminal to show."""
SEARCH_LOG.setLevel(logging.INFO)
SEARCH_LOG.propagate = False


class RunCancelled(OpgapError):
    """Someone has cancelled or paused it in Prefect."""


@dataclass(frozen=True)
class RunContext:
    run: RunFolder
    limits: Limits
    workers: int
    search_seconds: float = 0.0
    taps: TapPolicy = "all"
    working_folder: Path | None = None
    """Where the sweep was first started, since a model's code may use relative paths."""
    warms_up: bool = False
    is_light: bool = False
    """Its jobs need no torch."""
    cell_count: int = 1
    worker: Handover | None = None
    """Keeps a worker that pauses, and gives it the next job."""
    toolchain: Toolchain | None = None
    may_upgrade: bool = False
    """Only a fresh run does, since the others go on from an earlier one's results."""
    is_alone: bool = False
    """Its jobs wait until no other runs, and none starts beside them."""
    part: str = ""
    """Names some of the run's jobs, which can be ended apart from the others."""
    job_bytes: int = expected_job_bytes(0)
    peaks: list[int] = field(default_factory=list)
    """The peak resident memory of each job so far."""
    made_ahead: dict[str, int] = field(default_factory=dict)
    """The entries that this run made before their tasks began, and the memory that each took."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """What must not get from a job into a log or a message."""
    logger: logging.Logger | logging.LoggerAdapter[Any] = logging.getLogger("opgap")  # noqa: RUF009
    lease: Callable[[str], AbstractContextManager[object]] = nullcontext
    """Keeps other processes off the device with that name. It takes a Prefect server."""

    @classmethod
    def of(cls, run: RunFolder, sweep: Sweep, folder: Path | None = None) -> "RunContext":
        memory = int(sweep.memory_gb * GIGABYTE) if sweep.memory_gb else None
        workers = sweep.workers or default_worker_count()
        limits, folder = Limits(sweep.timeout_s, memory), folder or run.header().request.folder
        context = cls(run, limits, workers, sweep.search_s, sweep.taps, folder)
        secrets = tuple(it for model in sweep.models for it in secrets_in(model.args))
        return replace(context, cell_count=len(sweep.cells()), secrets=secrets)

    @property
    def is_crowded(self) -> bool:
        """The sweep has a cell for every worker, so two jobs side by side would gain no time."""
        return self.cell_count >= self.workers

    @property
    def cores_per_cell(self) -> int:
        return max(self.workers // self.cell_count, 1)

    @property
    def processes(self) -> int:
        """How many a job may fork itself into, for the cores and the memory that are free."""
        # A limit on memory is for one process.
        if self.limits.memory_bytes or not may_fork():
            return 1
        return max(min(self.cores_per_cell, free_memory() // (self.job_bytes * self.cell_count)), 1)

    def require_going_on(self) -> None:
        if POOL.is_cancelled(self.run.id):
            raise RunCancelled(f"The run was cancelled. To finish it: opgap rerun {self.run.id}")

    def sized_for(self, exported: Exported | None) -> "RunContext":
        weight_bytes = exported.weight_bytes if exported else None
        return replace(self, job_bytes=expected_job_bytes(weight_bytes))

    @property
    def store(self) -> Store:
        return self.run.store

    def end_jobs(self) -> None:
        """Those of its part, now and later."""
        POOL.cancel(self._owner)

    @property
    def job_folder(self) -> Path | None:
        """The temporary one of its part's only job, once that has been asked for."""
        return POOL.folder_of(self._owner)

    @property
    def _owner(self) -> str:
        return f"{self.run.id}/{self.part}"

    def run_job(self, title: str, function: str, *arguments: Any) -> Any:
        """Calls a function in a worker."""
        return self.result_of(title, self.send_job(title, function, *arguments))

    def send_job(self, title: str, function: str, *arguments: Any) -> Reply:
        kept, tell = self.worker or Handover(), functools.partial(SEARCH_LOG.info, "%s: %s", title)
        with _slots(self.workers).hold(self.job_bytes, self.is_alone):
            if kept.job and kept.is_waiting:
                return kept.job.send((function, dumps(arguments)), tell)
            reply, kept.job = POOL.run(
                function,
                arguments,
                self.limits,
                self._owner,
                self.warms_up,
                self.working_folder,
                self.toolchain,
                tell,
                self.is_light,
            )
        return reply

    def result_of(self, title: str, reply: Reply) -> Any:
        """Keeps what the job printed as a log."""
        hidden = functools.partial(without_secrets, secrets=self.secrets)
        reply = replace(reply, output=hidden(reply.output), failure=hidden(reply.failure))
        text = _TERMINAL_CODES.sub("", f"{reply.output}\n{hidden(reply.traceback)}").strip()
        log = self.run.save_log(title, f"{text}\n") if text else None
        self.peaks.append(reply.peak_bytes)
        peak = "its worker waits" if reply.is_paused else f"peak memory {reply.peak_bytes >> 20} MB"
        self.logger.info("%s: %s. %s", title, peak, _end_of(reply, log))
        if reply.result is None:
            raise StageFailed(_failure_message(reply), log, reply.blame, suspect=reply.suspect)
        return pickle.loads(reply.result)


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
