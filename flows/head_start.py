"""Lets a user's script run while Prefect starts, which takes about as long as a small export."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.local import Store
from opgap.flows.starting import Start
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.own.watching import begun_early
from opgap.tasks.stages.work import Work

# Not a parameter of the flow, since Prefect stores those.
BEGUN: ContextVar[tuple[Start, RunFolder] | None] = ContextVar("opgap_begun", default=None)


def gains_by_a_head_start(start: Start) -> bool:
    """Other cells would only wait for the workers longer."""
    first, *others = start.sweep.cells()
    return first.model.is_script and not (start.parent or others or first.environment.packages)


@contextlib.contextmanager
def head_start(store: Store, start: Start, is_last: bool) -> Iterator[RunFolder]:
    """The run exists from now on, so that `gc` spares what the script stores."""
    with store.locked():
        run = start.create_run(store, None)
    work = Work(RunContext.of(run, start.sweep), "export", (*start.sweep.cells(),), Progress())
    token = BEGUN.set((start, run))
    try:
        with run.being_worked_on(), begun_early(work, is_last):
            yield run
    finally:
        BEGUN.reset(token)
