"""The export stage's task."""

from typing import TYPE_CHECKING

from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.stages.export import job
else:
    job = InWorker("opgap.tasks.stages.export.job")


def export(work: Work) -> Outcome:
    """Loads the model and its samples, exports it, and checks the program against eager PyTorch."""
    dtypes = sorted({cell.target.casts_to for cell in work.cells if cell.target.casts_to})
    is_static = any(cell.target.wants_fixed_shapes for cell in work.cells)
    return Outcome(work.run("", job.export, dtypes, is_static))
