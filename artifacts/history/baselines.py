"""Chooses what each cell is compared with."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opgap.artifacts.formats import StoreError
from opgap.artifacts.history import gate
from opgap.artifacts.history.changes import Side, compare_cells
from opgap.artifacts.history.saved import Results, SavedReport
from opgap.artifacts.report.schema import CellReport, Change, Report, Unjudged
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.configs.environments import AT
from opgap.configs.errors import NotFoundError, suggest
from opgap.configs.gates import Gate
from opgap.configs.loading import Request
from opgap.configs.targets import SCRIPT

_MOST_EARLIER_RUNS = 60


@dataclass(frozen=True)
class _PastCell:
    """A cell as an earlier run had it."""

    folder: RunFolder | None
    """None for a file."""
    report: Report
    cell: CellReport


class History:
    """A sweep's runs before one of them."""

    def __init__(self, run: StoredRun, gates: Sequence[Gate] = ()) -> None:
        """`gates` take the place of the run's own."""
        self.run, self._open = run, functools.cache(StoredRun)
        self._header, self._gates = run.folder.header(), gates or run.report.fail_on
        self._sweep, self._is_adhoc = self._header.sweep, self._header.request.file is None
        recent = itertools.islice(run.folder.earlier(self._sweep.name), _MOST_EARLIER_RUNS)
        # By night, so that a late rerun of an old one does not count as the latest.
        earlier = [pair for pair in recent if pair[1].night <= run.report.night]
        self._earlier = sorted(earlier, key=lambda it: (it[1].night, it[1].run), reverse=True)
        self._past = _by_cell(self._earlier)
        self._request_of = functools.cache(_request_of)

    def unjudged(self, changes: Sequence[Change]) -> list[Unjudged]:
        """What the gate could not judge."""
        report = self.run.report
        if not self._gates:
            return []
        sides = ((cell.name, self.baseline_of(cell)) for cell in report.cells)
        baselines = {name: side.cell for name, side in sides if side}
        # A new cell has nothing to be worse than. One that has only ever failed the gate has.
        alone = [
            cell
            for cell in report.cells
            if cell.name not in baselines
            and (not baselines or (not self._sweep.baseline and self._same_cell(cell, self._past)))
        ]
        is_first_night = self._header.is_scheduled and not (
            baselines or self._sweep.baseline or any(it.changes for _, it in self._earlier)
        )
        return [
            *gate.lost_cells(report, self._expected()),
            *gate.without_baseline(() if is_first_night else alone),
            *gate.lacking_figures(report, changes, baselines, self._gates),
        ]

    def _expected(self) -> Iterator[tuple[str, CellReport]]:
        """The baseline's cells that this run was asked for, each with its run."""
        sources = {cell.model: cell.source for cell in self.run.report.cells}
        for then, *_ in self._candidates.values():
            is_other = (
                self._is_adhoc and then.folder and sources.get(then.cell.model) != then.cell.source
            )
            if is_other or not _covers(self._header.request, self.run.report, then.cell):
                continue
            later = itertools.takewhile(lambda it: it[1] is not then.report, self._earlier)  # noqa: B023
            # A later run that passed the gate without it has accepted that it is gone.
            if self._sweep.baseline or not any(self._accepted_loss(*it, then.cell) for it in later):
                yield then.report.run, then.cell

    def _accepted_loss(self, folder: RunFolder, report: Report, cell: CellReport) -> bool:
        request = self._request_of(folder) if cell.name not in report.gate_failures else None
        return request is not None and _covers(request, report, cell)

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

    def trend(self, cell: CellReport) -> list[list[tuple[str, CellReport]]]:
        """The cell on every night that had it: in its first run, and then in each retry."""
        report, nights = self.run.report, defaultdict(list)
        for then in reversed(self._same_cell(cell, self._past)):
            nights[then.report.night].append((then.report.run, then.cell))
        nights[report.run if report.is_fix else report.night].append((report.run, cell))
        return [*nights.values()]

    def _same_cell(self, cell: CellReport, past: dict[str, list[_PastCell]]) -> list[_PastCell]:
        # Without a sweep file, two unrelated models may both be called "build". A file of results
        # was chosen by hand, and may come from a checkout in another folder.
        return [
            then
            for then in past.get(cell.name, [])
            if not (self._is_adhoc and then.folder) or then.cell.source == cell.source
        ]

    @functools.cached_property
    def _candidates(self) -> dict[str, list[_PastCell]]:
        if not self._sweep.baseline:
            # Or else a second try would be compared with the very run that the gate stopped.
            return _by_cell(self._earlier, without_stopped=True) if self._gates else self._past
        if file := self._sweep.baseline_file:
            saved = SavedReport.parse(self.run.folder.baseline() or b"", f"The copy of {file}")
            return _by_cell([(None, saved.report)])
        pinned = RunFolder.find(self.run.folder.store, self._sweep.baseline)
        return _by_cell([(pinned, pinned.report())])

    def _baselines(self, cell: CellReport) -> list[_PastCell]:
        """The latest first, but last those that would hide what is new."""

        def hides_a_change(then: _PastCell) -> bool:
            if then.cell.error and cell.verdict == "gap":
                return True
            is_same_result = (then.cell.verdict, then.cell.sqnr_db) == (cell.verdict, cell.sqnr_db)
            return is_same_result and then.report.night == self.run.report.night

        return sorted(self._same_cell(cell, self._candidates), key=hides_a_change)


def _by_cell(
    runs: Sequence[tuple[RunFolder | None, Report]], without_stopped: bool = False
) -> dict[str, list[_PastCell]]:
    past: dict[str, list[_PastCell]] = {}
    for folder, report in runs:
        stopped = report.gate_failures if without_stopped else ()
        for cell in report.cells:
            if cell.verdict != "not_run" and cell.name not in stopped:
                past.setdefault(cell.name, []).append(_PastCell(folder, report, cell))
    return past


def _request_of(run: RunFolder) -> Request | None:
    with contextlib.suppress(StoreError, NotFoundError):
        return run.header().request
    return None


def _covers(request: Request, report: Report, cell: CellReport) -> bool:
    """Whether the run would have had that cell, as far as --model and --target go."""
    has_model = any(it.model == cell.model for it in report.cells)
    has_target = any(it.target == cell.target for it in report.cells)
    is_script = cell.options.get("lowered_by") == SCRIPT
    has_all_models = request.file and not request.models and not (request.targets and is_script)
    has_all_targets = is_script or (request.file and not (request.targets or request.program))
    return bool((has_model or has_all_models) and (has_target or has_all_targets))


def compare_runs(
    before: Results,
    after: Results,
    targets: tuple[str, str] | None = None,
    gates: Sequence[Gate] = (),
) -> tuple[list[Change], list[Unjudged]]:
    """The cells that both runs have; or each model on one of `targets` against the other."""
    sides = (
        dict(_cells(run, target))
        for run, target in zip((before, after), targets or (None, None), strict=True)
    )
    earlier, later = sides
    pairs = [(earlier[key], side) for key, side in later.items() if key in earlier]
    changes = [compare_cells(*pair, after.report.margins) for pair in pairs]
    if not (gates and changes):
        return changes, []
    expected = ((before.report.run, _as_if_on(it.cell, targets)) for it in earlier.values())
    if isinstance(after, StoredRun) and not targets:
        request = after.folder.header().request
        expected = (it for it in expected if _covers(request, after.report, it[1]))
    baselines = {now.cell.name: then.cell for then, now in pairs}
    return changes, [
        *gate.lost_cells(after.report, expected),
        *gate.lacking_figures(after.report, changes, baselines, gates),
    ]


def _as_if_on(cell: CellReport, targets: tuple[str, str] | None) -> CellReport:
    """The later side's counterpart of an earlier cell."""
    name = cell.target[: -len(targets[0])] + targets[1] if targets else cell.target
    return cell.model_copy(update={"target": name})


def _cells(run: Results, target: str | None) -> Iterator[tuple[str, Side]]:
    """`target` may be @NAME, for all targets of an environment."""

    def is_chosen(cell: CellReport) -> bool:
        names = cell.target, AT + cell.environment.name if AT in cell.target else ""
        return target is None or target.lower() in map(str.lower, names)

    if not (cells := [*filter(is_chosen, run.report.cells)]):
        known = dict.fromkeys(cell.target for cell in run.report.cells)
        raise NotFoundError(
            f"Run {run.report.run} has no target '{target}'. {suggest(str(target), known)}"
        )
    for cell in cells:
        if cell.verdict != "not_run":
            yield cell.name[: len(cell.name) - len(target or "")], Side(run, cell)
