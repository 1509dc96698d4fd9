"""Chooses what each cell is compared with."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from opgap.artifacts.history.changes import Side, compare_cells
from opgap.artifacts.reading import StoredRun
from opgap.artifacts.report import CellReport, Change, Report
from opgap.artifacts.runs import RunFolder
from opgap.configs.errors import NotFoundError, suggest
from opgap.configs.sweep import Margins, Sweep

_MOST_EARLIER_RUNS = 60


@dataclass(frozen=True)
class History:
    """A sweep's runs before one of them, the latest first."""

    run: StoredRun
    sweep: Sweep
    earlier: list[tuple[RunFolder, Report]]

    @classmethod
    def of(cls, run: StoredRun) -> "History":
        sweep = run.folder.header().sweep
        return cls(
            run, sweep, list(itertools.islice(run.folder.earlier(sweep.name), _MOST_EARLIER_RUNS))
        )

    def changes(self) -> list[Change]:
        """Each cell against the pinned run, or else against the last run that had it."""
        candidates = self.earlier
        if self.sweep.baseline:
            pinned = RunFolder.find(self.run.folder.store, self.sweep.baseline)
            candidates = [(pinned, pinned.report())]
        latest: dict[str, tuple[RunFolder, CellReport]] = {}
        for folder, report in reversed(candidates):
            latest.update(
                (cell.name, (folder, cell)) for cell in report.cells if cell.verdict != "not_run"
            )
        opened = functools.cache(StoredRun)
        return [
            compare_cells(
                Side(opened(latest[cell.name][0]), latest[cell.name][1]),
                Side(self.run, cell),
                self.sweep.margins,
            )
            for cell in self.run.report.cells
            if cell.name in latest
        ]

    @functools.cached_property
    def trends(self) -> dict[str, list[tuple[str, CellReport]]]:
        """Each cell in every run that had it, with the run's id. The oldest is first."""
        trends: dict[str, list[tuple[str, CellReport]]] = {}
        for report in (*(report for _, report in reversed(self.earlier)), self.run.report):
            for cell in report.cells:
                trends.setdefault(cell.name, []).append((report.run, cell))
        return trends


def compare_runs(
    before: StoredRun, after: StoredRun, margins: Margins, targets: tuple[str, str] | None = None
) -> list[Change]:
    """The cells that both runs have; or each model on one of `targets` against the other."""
    sides = (
        dict(_cells(run, target))
        for run, target in zip((before, after), targets or (None, None), strict=True)
    )
    earlier, later = sides
    return [
        compare_cells(earlier[key], side, margins) for key, side in later.items() if key in earlier
    ]


def _cells(run: StoredRun, target: str | None) -> Iterator[tuple[str, Side]]:
    known = dict.fromkeys(cell.target for cell in run.report.cells)
    if target and target.lower() not in (name.lower() for name in known):
        raise NotFoundError(
            f"Run {run.folder.id} has no target '{target}'. {suggest(target, known)}"
        )
    for cell in run.report.cells:
        if cell.verdict != "not_run" and (target or cell.target).lower() == cell.target.lower():
            yield cell.model if target else cell.name, Side(run, cell)
