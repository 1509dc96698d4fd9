"""The export stage's Prefect task."""

from opgap.artifacts.results import Exported
from opgap.tasks.stage import Outcome, Work, stage_task


@stage_task("export")
def export_task(work: Work) -> Outcome:
    """Loads the model and its samples, exports it, and checks the program against eager PyTorch."""
    needs_half = any(cell.target.casts_to_half for cell in work.cells)
    job = "opgap.tasks.export.job:export_model"
    return Outcome(work.context.run_job(work.title, job, Exported, work.model, needs_half))
