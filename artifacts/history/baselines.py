"""Chooses what each cell is compared with."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opgap.artifacts.formats import StoreError
from opgap.artifacts.history.changes import Side, compare_cells
from opgap.artifacts.history.saved import Results, SavedReport
from opgap.artifacts.report.schema import CellReport, Change, Report
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.configs.errors import NotFoundError, suggest
from opgap.configs.gates import Margins

_MOST_EARLIER_RUNS = 60


@dataclass(frozen=True)
class _Past:
    """A cell as an earlier run had it."""

    folder: RunFolder | None
    """None for a file."""
    report: Report
    cell: CellReport


class History:
    """A sweep's runs before one of them."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self._open = run, functools.cache(StoredRun)
        header = run.folder.header()
        self._sweep, self._is_adhoc = header.sweep, header.request.file is None
        recent = itertools.islice(run.folder.earlier(self._sweep.name), _MOST_EARLIER_RUNS)
        # By night, so that a late rerun of an old one does not count as the latest.
        earlier = [pair for pair in recent if pair[1].night <= run.report.night]
        self._past = _by_cell(
            sorted(earlier, key=lambda pair: (pair[1].night, pair[1].run), reverse=True)
        )

    def changes(self) -> list[Change]:
        """Each cell against the pinned run, or else against the last run that had it."""
        pairs = ((self.baseline_of(it), Side(self.run, it)) for it in self.run.report.cells)
        return [compare_cells(then, now, self._sweep.margins) for then, now in pairs if then]

    def baseline_of(self, cell: CellReport) -> Side | None:
        for then in self._baselines(cell):
            # One damaged run must not fail every night after it.
            with contextlib.suppress(StoreError, NotFoundError):
                earlier = self._open(then.folder) if then.folder else SavedReport(then.report)
                return Side(earlier, then.cell)
        return None

    def worse_below_db(self) -> dict[str, float]:
        """For each cell whose baseline has an SQNR, the one below which it counts as worse."""
        night = self.run.report.night
        # A rerun keeps its night's news.
        firsts = (
            min(baselines, key=lambda then: then.report.night == night).cell
            for baselines in map(self._baselines, self.run.report.cells)
            if baselines
        )
        margin = self._sweep.margins.sqnr_db
        return {cell.name: cell.sqnr_db - margin for cell in firsts if cell.sqnr_db is not None}

    def trend(self, cell: CellReport) -> list[tuple[str, CellReport]]:
        """The cell in every run that had it, with the run's id. The oldest is first."""
        earlier = [(then.report.run, then.cell) for then in self._same(cell, self._past)]
        return [*reversed(earlier), (self.run.report.run, cell)]

    def _same(self, cell: CellReport, past: dict[str, list[_Past]]) -> list[_Past]:
        # Without a sweep file, two unrelated models may both be called "build". A file of results
        # was chosen by hand, and may come from a checkout in another folder.
        return [
            then
            for then in past.get(cell.name, [])
            if not (self._is_adhoc and then.folder) or then.cell.source == cell.source
        ]

    @functools.cached_property
    def _candidates(self) -> dict[str, list[_Past]]:
        if not self._sweep.baseline:
            return self._past
        if file := self._sweep.baseline_file:
            saved = SavedReport.parse(self.run.folder.baseline() or b"", f"The copy of {file}")
            return _by_cell([(None, saved.report)])
        pinned = RunFolder.find(self.run.folder.store, self._sweep.baseline)
        return _by_cell([(pinned, pinned.report())])

    def _baselines(self, cell: CellReport) -> list[_Past]:
        """The latest first, but last those that would hide what is new."""

        def hides_news(then: _Past) -> bool:
            if then.cell.error and cell.verdict == "gap":
                return True
            is_same_result = (then.cell.verdict, then.cell.sqnr_db) == (cell.verdict, cell.sqnr_db)
            return is_same_result and then.report.night == self.run.report.night

        return sorted(self._same(cell, self._candidates), key=hides_news)


def _by_cell(runs: Sequence[tuple[RunFolder | None, Report]]) -> dict[str, list[_Past]]:
    past: dict[str, list[_Past]] = {}
    for folder, report in runs:
        for cell in report.cells:
            if cell.verdict != "not_run":
                past.setdefault(cell.name, []).append(_Past(folder, report, cell))
    return past


def compare_runs(
    before: Results, after: Results, margins: Margins, targets: tuple[str, str] | None = None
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


def _cells(run: Results, target: str | None) -> Iterator[tuple[str, Side]]:
    known = dict.fromkeys(cell.target for cell in run.report.cells)
    if target and target.lower() not in (name.lower() for name in known):
        raise NotFoundError(
            f"Run {run.report.run} has no target '{target}'. {suggest(target, known)}"
        )
    for cell in run.report.cells:
        if cell.verdict != "not_run" and (target or cell.target).lower() == cell.target.lower():
            yield cell.model if target else cell.name, Side(run, cell)
