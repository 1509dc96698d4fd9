"""The execute stage's Prefect task."""

from opgap.artifacts.results import Built, Captured, Executed, Ran
from opgap.tasks.context import StageFailed
from opgap.tasks.stage import Outcome, Work, stage_task


@stage_task("execute")
def execute_task(work: Work) -> Outcome:
    """Runs the shipped program for the verdict, then the tapped one for its tensors."""
    lowered = work.progress.lower
    assert lowered is not None
    arguments = work.cell.target, work.progress.export, lowered.shipped
    job = "opgap.tasks.execute.job:run_shipped"
    shipped = work.context.run_job(f"{work.title} (shipped)", job, Ran, *arguments)
    if lowered.tapped is None:
        return Outcome(Executed(shipped=shipped, tapped=None, tap_failure=lowered.tap_failure))
    try:
        return Outcome(Executed(shipped=shipped, tapped=capture(work, lowered.tapped, shipped)))
    except StageFailed as failure:
        if failure.is_environmental:
            raise
        return Outcome(Executed(shipped=shipped, tapped=None, tap_failure=failure.summary))


def capture(work: Work, tapped: Built, shipped: Ran) -> Captured:
    arguments = work.cell.target, work.progress.export, tapped, shipped
    job = "opgap.tasks.execute.job:run_tapped"
    return work.context.run_job(f"{work.title} (tapped)", job, Captured, *arguments)
