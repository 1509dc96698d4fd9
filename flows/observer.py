"""How a caller in this process follows a sweep."""

from contextvars import ContextVar

from opgap.artifacts.progress import Progress
from opgap.artifacts.report import Stage
from opgap.artifacts.runs import RunFolder
from opgap.configs.sweep import Cell, Sweep


class Observer:
    """Only notes the run, until a method is overridden. All are called in the flow's thread."""

    run: RunFolder | None = None

    def run_started(self, run: RunFolder, sweep: Sweep) -> None:
        self.run = run

    def stage_started(self, subject: str, cells: tuple[Cell, ...], stage: Stage) -> None:
        pass

    def stage_ended(
        self, subject: str, cells: tuple[Cell, ...], stage: Stage, progress: Progress
    ) -> None:
        pass


# Not a parameter of the flow, since Prefect stores those.
OBSERVER: ContextVar[Observer | None] = ContextVar("opgap_observer", default=None)
