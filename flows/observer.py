"""How others in the flow's process follow a sweep."""

from contextvars import ContextVar

from opgap.artifacts.report.schema import STAGES, Stage
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import Progress
from opgap.configs.sweep import Cell, Sweep


class Observer:
    """Keeps count of a run. Subclasses show it. Every method is called in the flow's thread."""

    def __init__(self) -> None:
        self.run: RunFolder | None = None
        self.has_lost_server = False
        self.stages_left: dict[str, int] = {}

    @property
    def percent(self) -> int:
        total = len(self.stages_left) * len(STAGES)
        return 100 * (total - sum(self.stages_left.values())) // max(total, 1)

    def run_started(self, run: RunFolder, sweep: Sweep) -> None:
        self.count_stages(run, sweep)
        self.run = run

    def count_stages(self, run: RunFolder, sweep: Sweep) -> None:
        self.stages_left = {
            cell.name: _stages_left(run.progress(index)) for index, cell in enumerate(sweep.cells())
        }

    def warned(self, message: str) -> None:
        pass

    def stage_started(self, subject: str, cells: tuple[Cell, ...], stage: Stage) -> None:
        pass

    def stage_ended(
        self, subject: str, cells: tuple[Cell, ...], stage: Stage, progress: Progress
    ) -> None:
        self.stages_left.update((cell.name, _stages_left(progress)) for cell in cells)


def _stages_left(progress: Progress) -> int:
    return len(STAGES) - STAGES.index(progress.next_stage) if progress.next_stage else 0


# Not a parameter of the flow, since Prefect stores those.
OBSERVER: ContextVar[Observer | None] = ContextVar("opgap_observer", default=None)
