"""The partition stage's task."""

import re
from typing import TYPE_CHECKING

from opgap.artifacts.store.results import OwnLowering, Partitioned
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.toolchain import backend_digest
from opgap.tasks.stages.work import Outcome, Work
from opgap.tasks.workers.messages import Blame

if TYPE_CHECKING:
    from opgap.tasks.stages.partition import job
else:
    job = InWorker("opgap.tasks.stages.partition.job")


def partition(work: Work) -> Outcome:
    """Quantizes for the target, and records what the backend's partitioner delegates and why."""
    target, exported = work.cell.backend, work.stored.exported
    cast = exported.casts.get(target.casts_to or "")
    own_rules = work.run("rules", job.digest_rules) if target.rules.custom else None
    own, as_made = exported.own, work.stored.ships_as_made
    is_static = not (target.has_dynamic_shapes or own)
    fixed = exported.sizing.fixed if exported.sizing and is_static else None
    size = work.fixed_size or (fixed[0] if fixed else None)
    parts = work.stored.sources, cast and cast.entry, fixed, size, own_rules
    entry = work.entry("partition", *parts, backend_digest(target))
    # Partitioning is the first half of a lowering, and an edge program does not survive saving.
    waits = work.stays_here and target.delegates and not (as_made and own and own.has_program)
    why = own.no_replay if own else None
    if why is None:
        try:
            options = size, waits, waits and work.shares_edge
            return Outcome(*work.build_once("", entry, Partitioned, job.partition, *options))
        except StageFailed as failure:
            if failure.is_environmental or not (as_made and own) or _is_alike(own, failure):
                raise
            why = failure.headlines[-1].removeprefix("Caused by ").rstrip(".")
    if not as_made:
        raise StageFailed(f"opgap cannot repeat this lowering: {why}.", blame=Blame.SETTING)
    entry = work.entry("partition", entry, why)
    return Outcome(*work.build_once("outputs only", entry, Partitioned, job.without_plan, why))


def _is_alike(own: OwnLowering, failure: StageFailed) -> bool:
    """The user's lowering ended with the same exception, or by the same signal."""
    kind = re.search(r"SIG[A-Z]+|exited with status|^\w+:", failure.summary)
    return bool(own.failure and kind and kind[0] in own.failure)
