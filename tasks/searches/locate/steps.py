"""Finds the step of a user's own lowering at which the numbers were lost."""

from typing import TYPE_CHECKING

from opgap.artifacts.runs.progress import Progress
from opgap.tasks.searches.locate.taps import needs_explaining
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.failure import attempt
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Work

if TYPE_CHECKING:
    from opgap.tasks.searches.locate import steps_job as job
else:
    job = InWorker("opgap.tasks.searches.locate.steps_job")


def has_own_steps(work: Work) -> bool:
    is_compared = work.progress.gap and work.wants_taps
    return bool(
        is_compared and work.stored.lowering.recorded and not work.stored.partitioned.no_plan
    )


def compare_steps(work: Work) -> Progress:
    """The edge passes take a lowering, which only a cell that needs explaining is given."""
    compared, failure = attempt(
        lambda: work.run("steps", job.compare_steps, needs_explaining(work))
    )
    compared = compared or work.stored.compared.warning(
        f"Its steps could not be compared: {failure}"
    )
    return work.progress.model_copy(update={"gap": compared})


STEPS = Task("steps", compare_steps, has_own_steps)
