"""The partition stage's Prefect task."""

from typing import TYPE_CHECKING

from opgap.artifacts.store.results import Partitioned
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.prefect_task import stage_task
from opgap.tasks.stages.toolchain import backend_digest
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.stages.partition import job
else:
    job = InWorker("opgap.tasks.stages.partition.job")


@stage_task("partition")
def partition_task(work: Work) -> Outcome:
    """Quantizes for the target, and records what the backend's partitioner delegates and why."""
    target, exported = work.cell.backend, work.stored.exported
    cast = exported.casts.get(target.casts_to or "")
    own_rules = work.run("rules", job.digest_rules) if target.rules.custom else None
    fixed = exported.sizing.fixed if exported.sizing and not target.has_dynamic_shapes else None
    size = work.fixed_size or (fixed[0] if fixed else None)
    parts = work.stored.handled.entry, cast and cast.entry, fixed, size, own_rules
    entry = work.entry("partition", *parts, backend_digest(target))
    # Partitioning is the first half of a lowering, and an edge program does not survive saving.
    waits = work.stays_here and target.delegates
    return Outcome(*work.build_once("", entry, Partitioned, job.partition, size, waits))
