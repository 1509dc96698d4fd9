"""A run's progress: live on a terminal, plain lines anywhere else."""

import logging
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from typing_extensions import Self

from opgap.artifacts.report.schema import STAGES, Stage
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import Progress
from opgap.cli.terminal import plain
from opgap.configs.sweep import Cell, Sweep
from opgap.flows.observer import Observer
from opgap.tasks.stages.context import SEARCH_LOG


class _Printer(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(plain(f"       {record.getMessage()}", "dim"), soft_wrap=True)


class PlainProgress(Observer):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console, self._printer = console, _Printer(console)

    def __enter__(self) -> Self:
        SEARCH_LOG.addHandler(self._printer)
        return self

    def __exit__(self, *exception: object) -> None:
        SEARCH_LOG.removeHandler(self._printer)

    def run_started(self, run: RunFolder, sweep: Sweep) -> None:
        super().run_started(run, sweep)
        scripts = sum(model.is_script for model in sweep.models)
        parts = [f"{len(sweep.models) - scripts} model(s) × {len(sweep.targets)} target(s)"]
        size = ", ".join(
            parts * (scripts < len(sweep.models)) + [f"{scripts} script(s)"] * bool(scripts)
        )
        self._console.print(plain(f"Run {run.id} of {sweep.name}: {size}"))

    def warned(self, message: str) -> None:
        self._console.print(plain("Warning: ", "yellow") + plain(message), soft_wrap=True)

    def stage_ended(
        self, subject: str, cells: tuple[Cell, ...], stage: Stage, progress: Progress
    ) -> None:
        super().stage_ended(subject, cells, stage, progress)
        self._announce(subject, stage, progress)

    def _announce(self, subject: str, stage: Stage, progress: Progress) -> None:
        verdict = f" -> {progress.verdict}" if progress.next_stage is None else ""
        outcome = f"{progress.statuses[stage]} in {progress.seconds[stage]:.1f} s{verdict}"
        self._console.print(
            plain(f"[{self.percent:3d}%] {subject} {stage}: {outcome}"), soft_wrap=True
        )


class LiveProgress(PlainProgress):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._started = time.monotonic()
        self._running: dict[str, tuple[Stage, float]] = {}
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(
            console=console,
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=5,
        )

    def __enter__(self) -> Self:
        self._live.start()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._live.stop()

    def stage_started(self, subject: str, cells: tuple[Cell, ...], stage: Stage) -> None:
        self._running[subject] = stage, time.monotonic()
        self._live.refresh()

    def _announce(self, subject: str, stage: Stage, progress: Progress) -> None:
        self._running.pop(subject, None)
        if progress.next_stage is None:
            style = {"pass": "green", "not_run": "yellow"}.get(progress.verdict, "red")
            self._console.print(plain(f"  {progress.verdict:<8}", style) + plain(subject))

    def _render(self) -> RenderableType:
        now = time.monotonic()
        jobs = Table.grid(padding=(0, 1))
        if not self.stages_left:
            jobs.add_row(self._spinner, plain("Starting Prefect and the workers"))
            return jobs
        for subject, (stage, since) in list(self._running.items()):
            step = f"{stage} ({STAGES.index(stage) + 1}/{len(STAGES)})"
            jobs.add_row(
                self._spinner,
                plain(subject),
                plain(step, "cyan"),
                plain(f"{now - since:.0f} s", "dim"),
            )
        done = list(self.stages_left.values()).count(0)
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(completed=self.percent, width=30),
            plain(f"{done}/{len(self.stages_left)} cells, {now - self._started:.0f} s"),
        )
        return Group(jobs, bar)


def progress_display(console: Console) -> PlainProgress:
    is_live = console.is_terminal and not console.is_dumb_terminal
    return LiveProgress(console) if is_live else PlainProgress(console)
