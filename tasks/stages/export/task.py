"""The export stage's task."""

from dataclasses import replace
from typing import TYPE_CHECKING

from opgap.artifacts.store.results import Exported
from opgap.configs.targets import PROGRAM, SCRIPT
from opgap.tasks.stages.pool import InWorker, script_environment
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.stages.export import job, own_job
else:
    job = InWorker("opgap.tasks.stages.export.job")
    own_job = InWorker("opgap.tasks.stages.export.own_job")


def export(work: Work) -> Outcome:
    """Loads the model and its samples, exports it, and checks the program against eager PyTorch."""
    lowered_by = work.cell.target.lowered_by
    if lowered_by == SCRIPT:
        # A script leaves a core free, and has seldom made the very same program before.
        work = replace(work, context=replace(work.context, warms_up=True))
        programs = work.run("", own_job.run_script, script_environment())
        return Outcome(next(it for it in programs if isinstance(it, Exported)), programs=programs)
    if lowered_by:
        return Outcome(
            work.run("", own_job.take_program if lowered_by == PROGRAM else own_job.run_recipe)
        )
    dtypes = sorted({cell.target.casts_to for cell in work.cells if cell.target.casts_to})
    is_static = not all(getattr(cell.target, "has_dynamic_shapes", True) for cell in work.cells)
    return Outcome(work.run("", job.export, dtypes, is_static))
