"""The tasks that stand in for export, partition and lower."""

import re
import time
from typing import TYPE_CHECKING

from opgap.artifacts.store.results import Built, Exported, OwnLowering, Partitioned
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.lower import task as lowering
from opgap.tasks.stages.own.ahead import Ahead
from opgap.tasks.stages.own.watching import watching_for
from opgap.tasks.stages.partition import task as partitioning
from opgap.tasks.stages.pool import POOL, InWorker
from opgap.tasks.stages.work import Outcome, Work
from opgap.tasks.workers.messages import Blame

if TYPE_CHECKING:
    from opgap.tasks.stages.own import export_job, job
else:
    export_job = InWorker("opgap.tasks.stages.own.export_job")
    job = InWorker("opgap.tasks.stages.own.job")

_FINISHED = (
    "A finished program shows only its outputs. To see its operators, run 'opgap check' on the"
    " script that makes it, or 'opgap import' on its ETRecord and ETDump."
)


def run_script(work: Work) -> Outcome:
    """Runs the export script, and notes the model and the steps behind each of its programs."""
    asked = time.monotonic()
    with watching_for(work) as watching, Ahead(work, watching) as ahead:
        # A script leaves a core free, and has seldom made the very same program before.
        POOL.warm_up(work.toolchain)
        programs = work.run("programs", export_job.collect_script, watching.wait(work))
        if isinstance(programs[0], Exported):
            ahead.keep(programs[0])
    first = next(it for it in programs if isinstance(it, Exported))
    return Outcome(first, seconds=max(asked - watching.began, 0), programs=programs)


def run_recipe(work: Work) -> Outcome:
    """Exports the model, and lowers it by the recipe."""
    return Outcome(work.run("", export_job.run_recipe))


def take_program(work: Work) -> Outcome:
    """Exports the model, and stores the finished program with it."""
    return Outcome(work.run("", export_job.take_program))


def skip_partitioning(
    work: Work, why: str = "it is a finished program", note: str = _FINISHED
) -> Outcome:
    """Counts the program's delegates."""
    if not work.stored.lowering.ships_as_made:
        raise StageFailed(f"opgap cannot repeat this lowering: {why}.", blame=Blame.SETTING)
    entry = work.entry("partition", work.stored.sources, why)
    return work.build_once("outputs only", entry, Partitioned, job.without_plan, why, note)


def partition(work: Work) -> Outcome:
    """Repeats the user's steps, and records what they delegate and why."""
    own, as_made = _own(work), work.stored.lowering.ships_as_made
    if (why := own.no_replay) is None:
        try:
            is_made = as_made and own.has_program
            return partitioning.partition(work, is_made)
        except StageFailed as failure:
            if failure.is_environmental or not as_made or _is_alike(own, failure):
                raise
            why = failure.headlines[-1].removeprefix("Caused by ").rstrip(".")
    note = f"Only the outputs could be compared, since opgap cannot repeat the lowering: {why}."
    return skip_partitioning(work, why, note)


def lower(work: Work) -> Outcome:
    """Takes the user's program, and builds those that show its intermediate tensors."""
    is_made = work.stored.lowering.ships_as_made
    return lowering.lower(work, _adopt if is_made else lowering.build_shipped)


def _adopt(work: Work) -> Outcome[Built]:
    own, target, has_plan = _own(work), work.cell.backend, not work.stored.partitioned.no_plan
    if own.failure is not None:
        if has_plan:
            # Failing in a worker, it leaves a log, and a message that pieces can be compared with.
            lowering.build_shipped(work)
        raise StageFailed(own.failure, blame=Blame.SETTING)
    if not (target.runs_as_ir and own.delegates and has_plan) or target.device:
        return Outcome(work.run("shipped", job.adopt_shipped))
    return Outcome(work.run("shipped", job.adopt_with_ir, lowering.build_shipped(work).result))


def _own(work: Work) -> OwnLowering:
    assert work.stored.exported.own is not None
    return work.stored.exported.own


def _is_alike(own: OwnLowering, failure: StageFailed) -> bool:
    """The user's lowering ended with the same exception, or by the same signal."""
    kind = re.search(r"SIG[A-Z]+|exited with status|^\w+:", failure.summary)
    return bool(own.failure and kind and kind[0] in own.failure)
