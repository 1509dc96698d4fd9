"""The handles stage's Prefect task."""

from opgap.artifacts.results import Handled
from opgap.tasks.stage import Outcome, Work, stage_task


@stage_task("handles")
def handles_task(work: Work) -> Outcome:
    """Gives every operator a debug handle, and records the float reference tensors."""
    exported = work.progress.export
    assert exported is not None
    entry = work.entry("handles", exported.entry)
    job = "opgap.tasks.handles.job:resolve_handles"
    return Outcome(*work.context.build_once(entry, work.title, job, Handled, exported))
