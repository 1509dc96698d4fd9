"""Takes a variant of a cell through the stages, inside the search that is running."""

from dataclasses import replace

from opgap.artifacts.report.schema import Stage
from opgap.tasks.stages.execute.task import execute_task
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.gap.task import gap_task
from opgap.tasks.stages.lower.task import lower_task
from opgap.tasks.stages.partition.task import partition_task
from opgap.tasks.stages.work import Work


def run_stages(work: Work, until: Stage = "gap") -> Work:
    """Those that it still lacks. It raises only a failure that says nothing about the variant."""
    work = replace(work, stays_here=True, failure=None)
    for task in (partition_task, lower_task, execute_task, gap_task):
        if (
            task.stage
            and task.stage == work.progress.next_stage
            and not getattr(work.progress, until)
        ):
            work = replace(work, stage=task.stage)
            try:
                work = work.after(task.function(work))
            except StageFailed as failure:
                if failure.is_environmental:
                    raise
                work = work.after(failure)
    return work
