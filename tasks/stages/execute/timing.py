"""Times a cell's shipped program, while no other job runs."""

from dataclasses import replace
from typing import TYPE_CHECKING

from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.results import Ran
from opgap.tasks.stages.execute.turns import taking_turn
from opgap.tasks.stages.failure import as_stage_failure
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Work
from opgap.tasks.workers.resources import usable_cores

if TYPE_CHECKING:
    from opgap.tasks.stages.execute import timing_job
else:
    timing_job = InWorker("opgap.tasks.stages.execute.timing_job")

_MEASURED = ("latency_ms", "timing", "times", "why_untimed")


def lacks_timing(progress: Progress) -> bool:
    ran = progress.execute and progress.execute.shipped
    return bool(ran and ran.rough_ms is not None and ran.latency_ms is None and progress.gap)


def time_shipped(work: Work) -> Ran:
    """A failure costs the cell its latency, and never its verdict."""
    alone = replace(work, stage="execute", context=replace(work.context, is_alone=True))
    try:
        with taking_turn(work.cell.backend.device, work.context) as folder:
            ran = alone.run("timed", timing_job.time_shipped, folder, usable_cores())
    # A device's turn comes from the Prefect server, which may have been lost.
    except Exception as error:
        why = as_stage_failure(error).summary
        return work.stored.executed.shipped.model_copy(update={"why_untimed": why})
    return ran.model_copy(update={"why_untimed": None})


def with_timing(progress: Progress, timed: Ran) -> Progress:
    assert progress.execute is not None
    shipped = progress.execute.shipped.model_copy(
        update={it: getattr(timed, it) for it in _MEASURED}
    )
    return progress.model_copy(
        update={"execute": progress.execute.model_copy(update={"shipped": shipped})}
    )


def timed(work: Work) -> Progress:
    progress = work.progress
    return with_timing(progress, time_shipped(work)) if lacks_timing(progress) else progress
