"""Times a run's programs one at a time, once nothing else is left to do."""

from dataclasses import replace

from prefect import get_run_logger

from opgap.artifacts.runs.folder import RunFolder
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.execute.timing import lacks_timing, timed
from opgap.tasks.stages.pool import POOL
from opgap.tasks.stages.search_log import SEARCH_LOG
from opgap.tasks.stages.work import Work


def time_programs(run: RunFolder) -> None:
    header = run.header()
    sweep = header.sweep
    context = replace(RunContext.of(run, sweep), logger=get_run_logger())
    every = ((index, cell, run.progress(index)) for index, cell in enumerate(sweep.cells()))
    due = [(index, cell, progress) for index, cell, progress in every if lacks_timing(progress)]
    if due:
        SEARCH_LOG.info("Timing %d cell(s), one at a time", len(due))
    try:
        for index, cell, progress in due:
            sized, is_forced = context.sized_for(progress.export), cell.name in header.forced
            progress = timed(Work(sized, "execute", (cell,), progress, is_forced=is_forced))
            context.require_going_on()
            run.save_progress(index, progress)
    except BaseException:
        POOL.cancel(run.id)
        raise
