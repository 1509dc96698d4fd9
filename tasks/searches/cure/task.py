"""The task that searches for one cell's cure."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opgap.artifacts.report.cures import Cure
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.targets import Target
from opgap.tasks.searches.cure.attempts import Attempt, Attempts
from opgap.tasks.searches.cure.changes import Move, amend
from opgap.tasks.searches.cure.search import CureSearch
from opgap.tasks.stages.execute.timing import timed
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.searches.cure import job
else:
    job = InWorker("opgap.tasks.searches.cure.job")


@dataclass(frozen=True)
class Remedy:
    model: str
    moves: tuple[Move, ...]
    operators: dict[int, HandleRow]
    cure: Cure
    float_needs_cpu: bool
    result: tuple[Target, Progress] | None
    """The cured cell, if the search has taken it through every stage with all of its samples."""

    def applied_to(self, target: Target) -> Target:
        return amend(target, self.moves, self.operators, (self.model,), self.float_needs_cpu)


def find_cure(work: Work, max_bytes: int | None, threads: int) -> Outcome:
    """Searches for the cheapest change that makes a cell pass."""
    attempts = Attempts(work, max_bytes, threads)

    def kept(best: Attempt, cure: Cure) -> Cure:
        """With its lines, and saved in case the run is stopped."""
        target = attempts.target_with(best.moves)
        lines, files = work.run("fix", job.lines_for_script, target)
        weights = target.weights and target.weights.file_name
        update = {"script_lines": lines, "script_files": files, "weights_file": weights}
        cure = cure.model_copy(update=update)
        if best.work:
            work.context.run.save_best(work.cell.name, best.work.having(cure=cure).progress)
        return cure

    best, cure = CureSearch(attempts, kept).run()
    cure = kept(best, cure) if best.moves else cure
    done = best.work if best.is_result and best.passes else None
    result = (done.cell.target, timed(done)) if done else None
    model, needs_cpu = work.cell.model.name, work.cell.backend.float_needs_cpu
    return Outcome(Remedy(model, best.moves, attempts.operators, cure, needs_cpu, result))
