"""The Prefect task that searches for one cell's cure."""

from dataclasses import dataclass, replace
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Failed

from opgap.artifacts.report import Cure
from opgap.artifacts.tables import HandleRow
from opgap.configs.targets import Target
from opgap.tasks.context import StageFailed
from opgap.tasks.cure.search import CureSearch
from opgap.tasks.cure.steps import Step, amend
from opgap.tasks.stage import Work


@dataclass(frozen=True)
class Remedy:
    model: str
    steps: tuple[Step, ...]
    operators: dict[int, HandleRow]
    cure: Cure

    def applied_to(self, target: Target) -> Target:
        return amend(target, self.steps, self.operators, (self.model,))


@task(name="fix", task_run_name="{work.subject} fix", cache_policy=NO_CACHE, persist_result=False)
def cure_task(work: Work) -> Any:
    """Searches for the cheapest change that makes a cell pass."""
    work = replace(work, context=replace(work.context, logger=get_run_logger()))
    exported = work.progress.export
    assert exported is not None
    try:
        search = CureSearch(work)
        steps, cure = search.run()
        if steps:
            target = amend(work.cell.target, steps, search.operators, models=())
            job = "opgap.tasks.cure.applying:script_lines"
            lines = work.context.run_job(
                f"{work.subject} fix", job, str, target, exported.is_symbolic
            )
            cure = cure.model_copy(update={"script_lines": lines})
    except StageFailed as failure:
        return Failed(message=failure.message, data=failure)
    return Remedy(work.model.name, steps, search.operators, cure)
