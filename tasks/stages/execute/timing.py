"""Times a cell's shipped program, while no other job runs."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from opgap.artifacts.keys import file_digest
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Timed
from opgap.tasks.stages.execute.device_lock import holding_device
from opgap.tasks.stages.failure import as_stage_failure
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.versions import runtime_versions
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
        if found := _time_once(work.on_runtime):
            update |= {"latency_ms": found.latency_ms, "timing": found.timing, "times": found.times}
            update["timed"] = Stored(entry=found.entry)
    # A device's turn comes from the Prefect server, which may have been lost.
    except Exception as error:
        update["why_untimed"] = as_stage_failure(error).summary
    executed = work.stored.executed
    shipped = executed.shipped.model_copy(update=update)
    return progress.model_copy(update={"execute": executed.model_copy(update={"shipped": shipped})})


def _time_once(work: Work) -> Timed | None:
    """A forced cell is timed again, and so is a device, which may change unseen between runs."""
    context, target, cores = work.context, work.cell.backend, usable_cores()
    entry, is_due = _entry(work, cores), work.is_forced or target.device
    known = context.store.find(entry, Timed)
    is_whole = known and (known.times is None or context.store.find(known.times.entry, Stored))
    if known and is_whole and (known.run == context.run.id or not is_due):
        return known
    if known:
        context.store.remove(entry)
    alone = replace(work, stage="execute", context=replace(context, is_alone=True))
    with holding_device(target.device, context) as folder:
        return alone.run("timed", timing_job.time_shipped, entry, context.run.id, folder, cores)


def _entry(work: Work, cores: int) -> str:
    stored, target = work.stored, work.cell.backend
    ran, shipped = stored.executed.shipped, stored.lowered.shipped
    what = shipped and shipped.entry, stored.partitioned.entry, ran.samples, ran.cut_short
    kernels = [*map(file_digest, filter(Path.is_file, map(Path, stored.exported.libraries)))]
    where = cores, ran.device, repr(target.device), runtime_versions(target), kernels
    return replace(work, is_forced=False).entry("timed", what, where)
