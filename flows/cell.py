"""What happens to one cell."""

from collections.abc import Generator

from opgap.configs.foreign_targets import ImportedDump
from opgap.tasks.searches.fixed_sizes import has_other_sizes, sizes_task
from opgap.tasks.searches.locate.alone import alone_task, has_suspects
from opgap.tasks.searches.locate.diagnosis import crash_task, has_crashed
from opgap.tasks.searches.locate.steps import has_own_steps, steps_task
from opgap.tasks.searches.locate.taps import lacks_tensors, tensors_task
from opgap.tasks.stages.execute.task import execute_task
from opgap.tasks.stages.export.task import export_task
from opgap.tasks.stages.gap.task import gap_task
from opgap.tasks.stages.handles.task import handles_task
from opgap.tasks.stages.importing.task import (
    lowered_elsewhere_task,
    recorded_dump_task,
    recorded_plan_task,
)
from opgap.tasks.stages.lower.task import lower_task
from opgap.tasks.stages.partition.task import partition_task
from opgap.tasks.stages.prefect_task import CellTask
from opgap.tasks.stages.work import Work


def cell_flow(work: Work) -> Generator[CellTask, Work, None]:
    """Each yield runs a Prefect task, and gives the cell as it then is.

    The scheduler runs the first two once for all of a model's cells. It passes over a stage that
    an earlier run has done, and over those after a failure.
    """
    yield export_task
    yield handles_task
    is_imported = isinstance(work.cell.target, ImportedDump)
    yield recorded_plan_task if is_imported else partition_task
    yield lowered_elsewhere_task if is_imported else lower_task
    yield recorded_dump_task if is_imported else execute_task
    work = yield gap_task

    if lacks_tensors(work):
        work = yield tensors_task
    if has_own_steps(work):
        work = yield steps_task
    if has_other_sizes(work):
        work = yield sizes_task
    if has_suspects(work):
        work = yield alone_task
    if has_crashed(work):
        yield crash_task
