"""Notes where each failing cell passes: in the sweep's other environments, or before an upgrade."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opgap.artifacts.history.baselines import History
from opgap.artifacts.report.environments import Elsewhere
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.tasks.searches.releases import release_of, step_that_differs
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.work import Work


def compare_releases(run: RunFolder, context: RunContext) -> None:
    cells = run.header().sweep.cells()
    works = [Work(context, "gap", (it,), run.progress(at)) for at, it in enumerate(cells)]
    failing = {at: it for at, it in enumerate(works) if it.progress.verdict in ("gap", "error")}
    history = History(StoredRun(run)) if failing else None
    for index, work in failing.items():
        assert history is not None
        found = [*_in_other_environments(work, works), *_before_an_upgrade(work, history)]
        context.require_going_on()
        if found or work.progress.passes_elsewhere:
            run.save_progress(index, work.having(passes_elsewhere=tuple(found)).progress)


def _in_other_environments(work: Work, works: Sequence[Work]) -> Iterator[Elsewhere]:
    def subject(of: Work) -> tuple[str, str]:
        return of.cell.model.name, of.cell.target.plain_name

    # The advice names the first: the next release that passes, if there is one.
    own = release_of(work)
    in_order = sorted(works, key=lambda it: (release_of(it) < own, release_of(it)))
    for other in in_order if work.cell.target.environment else ():
        environment = other.progress.environment
        if environment and subject(other) == subject(work) and other.progress.verdict == "pass":
            step = step_that_differs(work, other)
            yield Elsewhere(target=other.cell.target.name, environment=environment, made_by=step)


def _before_an_upgrade(work: Work, history: History) -> Iterator[Elsewhere]:
    now = history.run.cell(work.cell.name)
    then = history.baseline_of(now)
    if then is None or then.cell.verdict != "pass":
        return
    environment, step = then.cell.environment, None
    if environment.executorch in (None, now.environment.executorch):
        return
    # An edit of the model or of the sweep may have come with the upgrade.
    if not _asks_the_same(then.cell, now):
        return
    # A saved report has no program.
    if isinstance(then.run, StoredRun):
        progress = then.run.folder.progress(then.run.index_of(then.cell.name))
        step = step_that_differs(work, replace(work, progress=progress), is_at_hand=False)
    yield Elsewhere(
        target=now.target, run=then.run.report.run, environment=environment, made_by=step
    )


def _asks_the_same(old: CellReport, new: CellReport) -> bool:
    """A cell that fails in export has no fingerprint, so that cannot be known of it."""
    then, now = (
        it.fingerprint
        and (it.fingerprint.model_dump(exclude={"versions"}), it.options, it.limit_db)
        for it in (old, new)
    )
    return now is not None and now == then
