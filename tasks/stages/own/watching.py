"""The flow's side of a running script, which may have begun before its task did."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from opgap.configs.errors import Unavailable
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.own.shared_imports import shared_imports
from opgap.tasks.stages.pool import POOL, script_environment, start_beside
from opgap.tasks.stages.work import Work

if TYPE_CHECKING:
    from opgap.tasks.stages.own.script_job import Ended

_JOB = "opgap.tasks.stages.own.script_job:run_script"


class Watching(contextlib.ExitStack):
    """The script's files stay until this is closed."""

    def __init__(self, work: Work, shared: Sequence[str] = ()) -> None:
        super().__init__()
        self.began, kept = time.monotonic(), self.enter_context(contextlib.closing(Handover()))
        context = replace(work.context, toolchain=work.toolchain, worker=kept, is_light=not shared)
        environment = script_environment() | work.toolchain.variables()
        job = work.title(), _JOB, work.stored, environment, shared
        thread = self.enter_context(ThreadPoolExecutor(1))
        self._reply = start_beside(thread, context.send_job, *job)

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
