"""The flow's side of a running script, which may have begun before its task did."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from opgap.configs.errors import Unavailable
from opgap.tasks.engine.capture.journal import JOURNAL, Journal, RecordedSteps
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.own.shared_imports import shared_imports
from opgap.tasks.stages.pool import POOL, script_environment, start_beside
from opgap.tasks.stages.work import Work

if TYPE_CHECKING:
    from opgap.tasks.stages.own.script_job import Ended

_JOB = "opgap.tasks.stages.own.script_job:run_script"
_LOOK_EVERY_SECONDS = 0.05


class Watching(contextlib.ExitStack):
    """The script's files stay until this is closed."""

    def __init__(self, work: Work, shared: Sequence[str] = ()) -> None:
        super().__init__()
        self.began, kept = time.monotonic(), self.enter_context(contextlib.closing(Handover()))
        context = replace(work.context, toolchain=work.toolchain, worker=kept, is_light=not shared)
        self._context = replace(context, part=uuid.uuid4().hex)
        environment = script_environment() | work.toolchain.variables()
        job = work.title(), _JOB, work.stored, environment, shared
        thread = self.enter_context(ThreadPoolExecutor(1))
        self._reply = start_beside(thread, self._context.send_job, *job)

    @property
    def has_ended(self) -> bool:
        return self._reply.done()

    def wait_for_steps(
        self, is_enough: Callable[[RecordedSteps], bool]
    ) -> tuple[Path, RecordedSteps] | None:
        """Its journal's folder, and the steps of its first program. None if it takes too few."""
        has_ended = False
        # Its folder goes when its job fails.
        with contextlib.suppress(OSError):
            while not has_ended:
                has_ended = bool(wait([self._reply], _LOOK_EVERY_SECONDS).done)
                if folder := self._context.job_folder:
                    journal = Journal.read(folder / JOURNAL)
                    steps = next(
                        iter(journal.finished), None if journal.failure else journal.pending
                    )
                    if steps and is_enough(steps):
                        journal.wait_for_recordings()
                        return journal.folder, steps
        return None

    def wait(self, work: Work) -> "Ended":
        ended: Ended = work.context.result_of(work.title(), self._reply.result())
        work.context.peaks.append(ended.peak_bytes)
        return ended


_BEGUN: dict[str, Watching] = {}
"""By run."""


def watching_for(work: Work) -> Watching:
    return _BEGUN.pop(work.context.run.id, None) or Watching(work)


@contextlib.contextmanager
def begun_early(work: Work, is_last: bool) -> Iterator[None]:
    """For a run's only script. If no task has taken it over by the end, it is stopped.

    If the run `is_last` in this process, the script and the workers may share their imports.
    """
    run = work.context.run.id
    # The task says why an environment cannot be had.
    with contextlib.suppress(Unavailable):
        if shared := shared_imports(work.cell.model, work.toolchain) if is_last else ():
            POOL.start(toolchain=work.toolchain, shared=shared)
        _BEGUN[run] = Watching(work, shared)
    try:
        yield
    finally:
        if watching := _BEGUN.pop(run, None):
            POOL.cancel(run)
            with watching, contextlib.suppress(StageFailed):
                watching.wait(work)
