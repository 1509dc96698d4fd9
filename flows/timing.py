"""Times a run's programs one at a time, once nothing else is left to do."""

from dataclasses import replace

from prefect import get_run_logger

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.results import Ran
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.execute.timing import lacks_timing, time_shipped, with_timing
from opgap.tasks.stages.pool import POOL
from opgap.tasks.stages.search_log import SEARCH_LOG
from opgap.tasks.stages.work import Work


def time_programs(run: RunFolder) -> None:
    """Cells that run one program in one place get one figure."""
    sweep = run.header().sweep
    context = replace(RunContext.of(run, sweep), logger=get_run_logger())
    every = ((index, cell, run.progress(index)) for index, cell in enumerate(sweep.cells()))
    due = {
        index: Work(context.sized_for(progress.export), "execute", (cell,), progress)
        for index, cell, progress in every
        if lacks_timing(progress)
    }
    if due:
        SEARCH_LOG.info("Timing %d cell(s), one at a time", len(due))
    timed: dict[object, Ran] = {}
    try:
        for index, work in due.items():
            ran, shipped = work.stored.executed.shipped, work.stored.lowered.shipped
            key = shipped and shipped.entry, ran.device, ran.samples, repr(work.cell.target.device)
            if key not in timed:
                timed[key] = time_shipped(work)
                context.require_going_on()
            run.save_progress(index, with_timing(work.progress, timed[key]))
    except BaseException:
        POOL.cancel(run.id)
        raise
