"""Takes a cell through its stages and searches, with or without Prefect around each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opgap.artifacts.report.schema import STAGES, Stage
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.results import NotRun
from opgap.configs.sweep import Cell
from opgap.tasks.stages import kinds
from opgap.tasks.stages.execute.task import execute
from opgap.tasks.stages.export.task import export
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.gap.task import judge
from opgap.tasks.stages.handles.task import resolve_handles
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.importing import task as imported
from opgap.tasks.stages.lower.task import lower
from opgap.tasks.stages.own import task as own
from opgap.tasks.stages.partition.task import partition
from opgap.tasks.stages.work import Outcome, Work, outcome_of
from opgap.tasks.workers.messages import Blame


@dataclass(frozen=True)
class Task:
    """A stage, or a search that may follow the stages."""

    name: str
    function: Callable[[Work], Outcome | Progress]
    is_needed: Callable[[Work], bool] = lambda work: True

    @property
    def stage(self) -> Stage | None:
        return next((it for it in STAGES if it == self.name), None)

    def is_due(self, work: Work) -> bool:
        """No stage is, if an earlier run has done it or one before it has failed."""
        return self.stage == work.progress.next_stage if self.stage else self.is_needed(work)


# Export, partition, lower and execute.
_DIFFERING: dict[type[kinds.Stock], tuple[Callable[[Work], Outcome[Any]], ...]] = {
    kinds.Stock: (export, partition, lower, execute),
    kinds.Scripted: (own.run_script, own.partition, own.lower, execute),
    kinds.Watched: (own.run_recipe, own.partition, own.lower, execute),
    kinds.Finished: (own.take_program, own.skip_partitioning, own.lower, execute),
    kinds.Imported: (export, imported.read_plan, imported.skip_lowering, imported.read_dump),
}


def stages_of(cell: Cell) -> tuple[Task, ...]:
    first, *middle = _DIFFERING[kinds.kind_of(cell)]
    return tuple(map(Task, STAGES, (first, resolve_handles, *middle, judge)))


def drive(work: Work, tasks: Sequence[Task], is_trial: bool = False) -> Work:
    """Of a search's trial, a failure that says nothing about its program is raised."""
    task, work = None, replace(work, handover=Handover(), failure=None)
    while task := next_task(work, tasks, after=task):
        work = replace(work, stage=task.stage or work.stage)
        outcome = outcome_of(task.function, work)
        if is_trial and isinstance(outcome, StageFailed) and outcome.is_environmental:
            raise outcome
        if is_trial and isinstance(outcome, Outcome) and isinstance(outcome.result, NotRun):
            raise StageFailed(outcome.result.reason, blame=Blame.SET_UP)
        work.context.peaks.append(getattr(outcome, "peak_bytes", 0))
        work = work.after(outcome)
    return work


def run_trial(work: Work, *searches: Task, until: Stage = "gap") -> Work:
    """Takes a variant of a cell through the stages that it lacks, within a search."""
    return drive(work, [*stages_of(work.cell)[: STAGES.index(until) + 1], *searches], is_trial=True)


def next_task(work: Work, tasks: Sequence[Task], after: Task | None = None) -> Task | None:
    rest = tasks[tasks.index(after) + 1 :] if after else tasks
    return next((task for task in rest if task.is_due(work)), None)
