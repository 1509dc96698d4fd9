"""Takes a run from its start to its report."""

from collections.abc import Sequence
from datetime import datetime, timezone

from opgap.artifacts.history.baselines import History
from opgap.artifacts.history.saved import operator_tables
from opgap.artifacts.pages.history import write_history
from opgap.artifacts.pages.html import render_html
from opgap.artifacts.report.schema import Report
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.flows.executor import Executor
from opgap.flows.fixing import apply_cures
from opgap.flows.observer import Observer
from opgap.flows.releases import compare_releases
from opgap.flows.scheduler import Scheduler
from opgap.flows.starting import Start
from opgap.tasks.stages.context import SEARCH_LOG, RunContext
from opgap.tasks.stages.execute.timing import lacks_timing, timed
from opgap.tasks.stages.pool import POOL
from opgap.tasks.stages.work import Work


def run_cells(
    run: RunFolder,
    start: Start,
    here: Executor,
    anywhere: Executor,
    observers: Sequence[Observer] = (),
) -> None:
    try:
        if start.to_fix:
            # On this machine, where the terminal can follow it and the user's own rules are.
            start = apply_cures(run, start, here, next(iter(observers), Observer()))
            for observer in observers:
                observer.count_stages(run, start.sweep)
        Scheduler(run, start, here, anywhere, observers).run()
        compare_releases(run, here.beside_tasks(RunContext.of(run, run.header().sweep)))
        _time_programs(run, here)
    except BaseException:
        POOL.cancel(run.id)
        raise


def _time_programs(run: RunFolder, executor: Executor) -> None:
    """One at a time, once nothing else is left to do."""
    header = run.header()
    context = executor.beside_tasks(RunContext.of(run, header.sweep))
    every = ((index, cell, run.progress(index)) for index, cell in enumerate(header.sweep.cells()))
    due = [(index, cell, progress) for index, cell, progress in every if lacks_timing(progress)]
    if due:
        SEARCH_LOG.info("Timing %d cell(s), one at a time", len(due))
    for index, cell, progress in due:
        sized, is_forced = context.sized_for(progress.export), cell.name in header.forced
        progress = timed(Work(sized, "execute", (cell,), progress, is_forced=is_forced))
        context.require_going_on()
        run.save_progress(index, progress)


def finish(run: RunFolder) -> Report:
    history = History(StoredRun(run))
    changes = tuple(history.changes())
    update = {"finished": datetime.now(timezone.utc), "changes": changes}
    update |= {"unjudged": tuple(history.unjudged(changes))}
    update |= {"html": run.html_uri, "operator_tables": operator_tables(history.run)}
    report = history.run.report.model_copy(update=update)
    run.finish(report, render_html(report, history))
    write_history(run.store)
    return report
