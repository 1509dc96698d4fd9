"""The partition stage's task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opgap.artifacts.keys import remembered_digest
from opgap.artifacts.store.results import Partitioned
from opgap.configs.dims import Size
from opgap.tasks.compat.shortcuts.switch import why_no_shortcuts
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.versions import backend_digest
from opgap.tasks.stages.work import Outcome, Work
from opgap.tasks.workers.starters import may_fork

if TYPE_CHECKING:
    from opgap.tasks.stages.partition import job
else:
    job = InWorker("opgap.tasks.stages.partition.job")


def partition(work: Work, is_made: bool = False) -> Outcome:
    """Quantizes for the target, and records what the backend's partitioner delegates and why."""
    target, entry = work.cell.backend, partition_entry(work)
    if handover := work.handover if target.delegates else None:
        is_tapped = work.wants_taps and not (work.is_deferring_taps or target.devtools)
        can_share = target.shares_edge and not why_no_shortcuts(work.toolchain.versions)
        # Where a worker cannot fork, a free core is better spent on a lowering of its own.
        is_worth_it = may_fork() or work.context.is_crowded
        handover.takes_taps = is_tapped and can_share and is_worth_it
    # A program that the user's own lowering has made is not built again.
    options = (
        _sizes(work)[1],
        bool(handover and not is_made),
        bool(handover and handover.takes_taps),
    )
    return work.within(worker=handover).build_once("", entry, Partitioned, job.partition, *options)


def partition_entry(work: Work) -> str:
    target = work.cell.backend
    cast = work.stored.exported.casts.get(target.casts_to or "")
    own_rules = work.run("rules", job.digest_rules) if target.rules.custom else None
    weights = target.weights and target.weights.file and remembered_digest(work.stored.weights_file)
    parts = work.stored.sources, cast and cast.entry, *_sizes(work), own_rules, weights
    return work.entry("partition", *parts, backend_digest(target, work.toolchain))


def _sizes(work: Work) -> tuple[Sequence[Size] | None, Size | None]:
    """For a backend without dynamic shapes: all that are tried, and this program's."""
    sizing = work.stored.exported.sizing
    # The user's own steps decide about their shapes.
    is_static = not (work.stored.lowering.recorded or work.cell.backend.has_dynamic_shapes)
    fixed = sizing.fixed if sizing and is_static else None
    return fixed, work.fixed_size or (fixed[0] if fixed else None)
