"""The handles stage's task."""

from typing import TYPE_CHECKING

from opgap.artifacts.store.results import Handled
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.stages.handles import job
else:
    job = InWorker("opgap.tasks.stages.handles.job")


def resolve_handles(work: Work) -> Outcome:
    """Gives every operator a debug handle, and records the float reference tensors."""
    entry = work.entry("handles", work.stored.exported.entry)
    # New handles mean new lowerings, and this job need not wait for the workers to get ready.
    work = work.within(warms_up=True)
    return work.build_once("", entry, Handled, job.resolve_handles)
