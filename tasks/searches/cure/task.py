"""The Prefect task that searches for one cell's cure."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Failed

from opgap.artifacts.report.cures import Cure
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.errors import Unavailable
from opgap.configs.targets import Target
from opgap.tasks.searches.cure.attempts import Attempts
from opgap.tasks.searches.cure.changes import Move, amend
from opgap.tasks.searches.cure.search import CureSearch
from opgap.tasks.stages.execute.timing import timed
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.prefect_task import Sealed

if TYPE_CHECKING:
    from opgap.tasks.searches.cure import job
else:
    job = InWorker("opgap.tasks.searches.cure.job")


@dataclass(frozen=True)
class Remedy:
    model: str
    moves: tuple[Move, ...]
    operators: dict[int, HandleRow]
    cure: Cure
    float_needs_cpu: bool
    result: tuple[Target, Progress] | None
    """The cured cell, if the search has taken it through every stage with all of its samples."""

    def applied_to(self, target: Target) -> Target:
        return amend(target, self.moves, self.operators, (self.model,), self.float_needs_cpu)


@task(
    name="fix",
    task_run_name="{work.content.subject} fix",
    cache_policy=NO_CACHE,
    persist_result=False,
)
def cure_task(work: Sealed, max_bytes: int | None, threads: int) -> Any:
    """Searches for the cheapest change that makes a cell pass."""
    cell = replace(work.content, context=replace(work.content.context, logger=get_run_logger()))
    try:
        attempts = Attempts(cell, max_bytes, threads)
        best, cure = CureSearch(attempts).run()
        if best.moves:
            target = attempts.target_with(best.moves)
            lines = cell.run("fix", job.lines_for_script, target)
            cure = cure.model_copy(update={"script_lines": lines})
    except (StageFailed, Unavailable) as failure:
        return Failed(message=str(failure), data=failure)
    done = best.work if best.is_result and best.passes else None
    result = (done.cell.target, timed(done)) if done else None
    needs_cpu = cell.cell.backend.float_needs_cpu
    return Remedy(cell.cell.model.name, best.moves, attempts.operators, cure, needs_cpu, result)
