"""The Prefect task that searches for one cell's cure."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Failed

from opgap.artifacts.report.schema import Cure
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.errors import Unavailable
from opgap.configs.targets import Target
from opgap.tasks.searches.cure.changes import Move, amend
from opgap.tasks.searches.cure.search import CureSearch
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Work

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

    def applied_to(self, target: Target) -> Target:
        return amend(target, self.moves, self.operators, (self.model,), self.float_needs_cpu)


@task(name="fix", task_run_name="{work.subject} fix", cache_policy=NO_CACHE, persist_result=False)
def cure_task(work: Work) -> Any:
    """Searches for the cheapest change that makes a cell pass."""
    work = replace(work, context=replace(work.context, logger=get_run_logger()))
    try:
        search = CureSearch(work)
        moves, cure = search.run()
        needs_cpu = work.cell.backend.float_needs_cpu
        if moves:
            target = amend(work.cell.backend, moves, search.operators, (), needs_cpu)
            lines = work.run("fix", job.lines_for_script, target)
            cure = cure.model_copy(update={"script_lines": lines})
    except (StageFailed, Unavailable) as failure:
        return Failed(message=str(failure), data=failure)
    return Remedy(work.cell.model.name, moves, search.operators, cure, needs_cpu)
