"""Turns a copy of a run into one whose targets have the cures for its bad cells."""

from dataclasses import replace
from functools import partial

from opgap.artifacts.report.cures import Cure
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import Progress
from opgap.flows.executor import Executor
from opgap.flows.observer import Observer
from opgap.flows.starting import Start
from opgap.tasks.searches.cure.changes import sweep_lines
from opgap.tasks.searches.cure.task import Remedy, find_cure
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.work import Outcome, Work


def apply_cures(run: RunFolder, start: Start, executor: Executor, observer: Observer) -> Start:
    """The cells that changed then go through the stages that they lack, with all samples."""
    remedies = _search(run, start, executor, observer)
    cells, sweep = start.sweep.cells(), start.sweep
    for index, remedy in remedies.items():
        sweep = sweep.with_target(
            cells[index].model, remedy.applied_to(sweep.target_of(cells[index]))
        )
    inherited: list[Progress] = list(start.inherited)
    for index, report in enumerate(start.parent.report().cells if start.parent else ()):
        # What fails before any backend has no cure here, and the run should say so.
        if report.name in (start.to_fix or ()) and not inherited[index].handles:
            cure = Cure(changes=(), before=report.standing, attempts=0)
            inherited[index] = inherited[index].model_copy(update={"cure": cure})
    for index, remedy in remedies.items():
        progress, cure = inherited[index], remedy.cure
        if remedy.moves:
            cell, progress = sweep.cells()[index], progress.before("partition")
            # Another model's cure may have changed the target that they share.
            if remedy.result and remedy.result[0] == progress.resolve(cell).target:
                progress = remedy.result[1]
            lines = sweep_lines(sweep.target_of(cell))
            cure = cure.model_copy(update={"sweep_lines": lines})
        inherited[index] = progress.model_copy(update={"cure": cure})
    run.amend(sweep, inherited)
    return replace(start, sweep=sweep, inherited=inherited)


def _search(
    run: RunFolder, start: Start, executor: Executor, observer: Observer
) -> dict[int, Remedy]:
    assert start.parent is not None
    cells, context = start.sweep.cells(), RunContext.of(run, start.sweep)
    futures, threads = {}, max(context.workers // (len(start.to_fix or ()) or 1), 1)
    task = Task("fix", partial(find_cure, max_bytes=start.max_bytes, threads=threads))
    for index, cell in enumerate(cells):
        if cell.name in (start.to_fix or ()) and start.inherited[index].handles:
            progress = start.parent.progress(index)
            work = Work(context.sized_for(progress.export), "gap", (cell,), progress)
            futures[index] = executor.submit(task, work)
    outcomes = {index: executor.outcome(it) for index, it in futures.items()}
    context.require_going_on()
    found = {at: it.result if isinstance(it, Outcome) else it for at, it in outcomes.items()}
    for index, result in found.items():
        if not isinstance(result, Remedy):
            why = getattr(result, "reason", result)
            observer.warned(f"{cells[index].name}: the search for a cure stopped. {why}")
    return {index: it for index, it in found.items() if isinstance(it, Remedy)}
