"""The execute stage's Prefect task."""

from opgap.artifacts.results import Built, Captured, Executed, Ran
from opgap.tasks.context import attempt
from opgap.tasks.stage import Outcome, Work, stage_task


@stage_task("execute")
def execute_task(work: Work) -> Outcome:
    """Runs the shipped program for the verdict, then the others for their tensors."""
    target, lowered = work.cell.target, work.progress.lower
    assert lowered is not None
    if lowered.shipped is None:
        job = "opgap.tasks.dumps.importing:read_imported"
        return Outcome(work.context.run_job(work.title, job, Executed, target, work.progress))
    arguments = target, work.progress.export, lowered.shipped
    job = "opgap.tasks.execute.job:run_shipped"
    shipped = work.context.run_job(f"{work.title} (shipped)", job, Ran, *arguments)
    with_taps, recorded = lowered.tapped, lowered.recorded
    tapped, tap_failure = attempt(lambda: capture(work, with_taps, shipped) if with_taps else None)
    dumped, dump_failure = attempt(lambda: read_dump(work, recorded, shipped) if recorded else None)
    executed = Executed(
        shipped=shipped,
        tapped=tapped,
        tap_failure=tap_failure or lowered.tap_failure,
        dumped=dumped,
        dump_failure=dump_failure or lowered.dump_failure,
    )
    return Outcome(executed)


def capture(work: Work, tapped: Built, shipped: Ran) -> Captured:
    arguments = work.cell.target, work.progress.export, tapped, shipped
    job = "opgap.tasks.execute.job:run_tapped"
    return work.context.run_job(f"{work.title} (tapped)", job, Captured, *arguments)


def read_dump(work: Work, recorded: Built, shipped: Ran) -> Captured:
    arguments = work.cell.target, work.progress, recorded, shipped
    job = "opgap.tasks.dumps.job:run_recorded"
    return work.context.run_job(f"{work.title} (dumped)", job, Captured, *arguments)
