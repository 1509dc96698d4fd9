"""The tasks that stand in for partition, lower and execute in an import."""

from typing import TYPE_CHECKING

from opgap.artifacts.keys import file_digest
from opgap.artifacts.store.results import Lowered, Partitioned
from opgap.configs.foreign_targets import ImportedDump
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.stages.importing import job
else:
    job = InWorker("opgap.tasks.stages.importing.job")


def read_plan(work: Work) -> Outcome:
    """Reads the partitions from the ETRecord."""
    target = work.cell.target
    assert isinstance(target, ImportedDump)
    entry = work.entry("partition", work.stored.handled.entry, file_digest(target.etrecord))
    return work.build_once("", entry, Partitioned, job.read_plan, target)


def skip_lowering(work: Work) -> Outcome:
    """Has nothing to build."""
    return Outcome(Lowered(shipped=None), is_cached=True)


def read_dump(work: Work) -> Outcome:
    """Reads the outputs and the operators' tensors from the ETDump."""
    target = work.cell.target
    assert isinstance(target, ImportedDump)
    return Outcome(work.run("", job.read_dump, target))
