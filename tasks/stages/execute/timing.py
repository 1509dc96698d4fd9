"""Times a cell's shipped program, while no other job runs."""

import platform
from dataclasses import replace
from typing import TYPE_CHECKING

from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Timed
from opgap.tasks.stages.execute.turns import taking_turn
from opgap.tasks.stages.failure import as_stage_failure
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.toolchain import runtime_versions
from opgap.tasks.stages.work import Work
from opgap.tasks.workers.resources import usable_cores

if TYPE_CHECKING:
    from opgap.tasks.stages.execute import timing_job
else:
    timing_job = InWorker("opgap.tasks.stages.execute.timing_job")


def lacks_timing(progress: Progress) -> bool:
    ran = progress.execute and progress.execute.shipped
    return bool(ran and ran.rough_ms is not None and ran.latency_ms is None and progress.gap)


def timed(work: Work) -> Progress:
    """A failure costs the cell its latency, and never its verdict."""
    progress = work.progress
    if not lacks_timing(progress):
        return progress
    update: dict[str, object] = {"why_untimed": None}
    try:
        if found := _time_once(work):
            update |= {"latency_ms": found.latency_ms, "timing": found.timing}
            update["times"] = Stored(entry=found.entry) if found.has_times else None
    # A device's turn comes from the Prefect server, which may have been lost.
    except Exception as error:
        update["why_untimed"] = as_stage_failure(error).summary
    executed = work.stored.executed
    shipped = executed.shipped.model_copy(update=update)
    return progress.model_copy(update={"execute": executed.model_copy(update={"shipped": shipped})})


def _time_once(work: Work) -> Timed | None:
    """One program has one figure on this machine. A device may change unseen between runs."""
    stored, target, cores = work.stored, work.cell.backend, usable_cores()
    ran, shipped = stored.executed.shipped, stored.lowered.shipped
    what = shipped and shipped.entry, stored.partitioned.entry, ran.samples, ran.cut_short
    where = platform.node(), cores, ran.device, repr(target.device), runtime_versions(target)
    work = replace(
        work,
        stage="execute",
        context=replace(work.context, is_alone=True),
        is_forced=work.is_forced or bool(target.device),
    )
    entry = work.entry("timed", what, where)
    if known := work.context.store.find(entry, Timed):
        return known
    with taking_turn(target.device, work.context) as folder:
        return work.run("timed", timing_job.time_shipped, entry, folder, cores)
