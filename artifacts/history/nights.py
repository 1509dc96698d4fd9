"""Each sweep's cells from night to night. A run and its retries are one night."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from opgap.artifacts.history.summaries import CellSummary, RunSummary, read_summaries
from opgap.artifacts.store.local import Store


class Attempt(NamedTuple):
    run: RunSummary
    place: int
    """Among the run's cells."""
    cell: CellSummary


class CellNight(NamedTuple):
    first: Attempt
    retries: list[Attempt]
    """Without those that only passed again."""

    def outcome(self, before: str | None) -> Attempt:
        """A retry that could not run changes nothing."""
        judged = (it for it in reversed(self.retries) if it.cell.verdict != "not_run")
        return next((it for it in judged if not before or it.run.run < before), self.first)


@dataclass
class CellHistory:
    name: str
    nights: dict[str, CellNight] = field(default_factory=dict)
    """By the night's id, the oldest first."""

    @functools.cached_property
    def outcomes(self) -> list[Attempt]:
        """How each night stood when the next began. A later retry says nothing about that time."""
        return [*map(CellNight.outcome, self.nights.values(), [*self.nights, None][1:])]

    @property
    def now(self) -> Attempt:
        return self.outcomes[-1]

    @functools.cached_property
    def failures(self) -> list[Attempt]:
        """Since it last passed, the oldest first. A night without a result ends nothing."""
        passes = (at for at, it in enumerate(self.outcomes, 1) if it.cell.verdict == "pass")
        return [it for it in self.outcomes[max(passes, default=0) :] if it.cell.fails]

    @property
    def has_passed(self) -> bool:
        return any(it.cell.verdict == "pass" for it in self.outcomes)

    @property
    def breaking(self) -> Attempt | None:
        """The first run that showed the failure which it still has."""
        if not self.failures:
            return None
        first, retries = self.nights[self.failures[0].run.night]
        return next(it for it in (first, *retries) if it.cell.fails)


@dataclass
class SweepHistory:
    name: str
    nights: dict[str, list[RunSummary]]
    """Each night's runs, the oldest first."""
    cells: list[CellHistory]

    @property
    def is_adhoc(self) -> bool:
        return self.last_runs[0].is_adhoc

    @functools.cached_property
    def last_night(self) -> str:
        """A run of only some models or targets does not take a whole one's place."""
        return max(self.nights, key=lambda it: (not self.nights[it][0].is_partial, it))

    @property
    def last_runs(self) -> list[RunSummary]:
        return self.nights[self.last_night]

    def cell_of(self, night: str, name: str) -> CellHistory | None:
        return next((it for it in self.cells if it.name == name and night in it.nights), None)

    def is_retry(self, run: str) -> bool:
        """Not if it is the first to finish the latest night."""
        latest = (runs for night, runs in self.nights.items() if night >= self.last_night)
        firsts = {next((it.run for it in runs if it.is_finished), None) for runs in latest}
        return run not in firsts and run not in self.nights

    def upgrades(self, nights: Sequence[str]) -> dict[str, set[tuple[str, str]]]:
        """The releases of ExecuTorch that cells went from and to, on those nights."""
        found, wanted = defaultdict(set), {*nights}
        for cell in self.cells:
            known = (it.first for it in cell.nights.values() if it.first.cell.executorch)
            for then, now in pairwise(known):
                if then.cell.executorch != now.cell.executorch and now.run.night in wanted:
                    found[now.run.night].add((str(then.cell.executorch), str(now.cell.executorch)))
        return dict(sorted(found.items()))


class StoreHistory(NamedTuple):
    sweeps: list[SweepHistory]
    """The latest first, and runs without a sweep file last."""
    unreadable: list[str]

    def of_sweep(self, name: str) -> SweepHistory | None:
        return next((it for it in self.sweeps if it.name == name), None)


def read_history(store: Store) -> StoreHistory:
    summaries, unreadable = read_summaries(store)
    nights: dict[str, dict[str, list[RunSummary]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(summaries, key=lambda it: (it.night, it.run)):
        if not run.is_fix:
            nights[run.sweep][run.night].append(run)
    sweeps = [SweepHistory(name, dict(it), [*_cells(it)]) for name, it in nights.items()]
    sweeps.sort(key=lambda it: (not it.is_adhoc, max(it.nights)), reverse=True)
    return StoreHistory(sweeps, unreadable)


def _cells(nights: dict[str, list[RunSummary]]) -> Iterator[CellHistory]:
    cells: dict[tuple[str, str], dict[str, CellNight]] = defaultdict(dict)
    for night, runs in nights.items():
        for run in runs:
            for place, cell in enumerate(run.cells):
                own, attempt = cells[cell.name, cell.source], Attempt(run, place, cell)
                if night not in own or not own[night].first.cell.is_reached:
                    own[night] = CellNight(attempt, [])
                elif cell.is_reached:
                    before = (own[night].retries or [own[night].first])[-1].cell
                    if {before.verdict, cell.verdict} != {"pass"}:
                        own[night].retries.append(attempt)
    return (CellHistory(name, own) for (name, _), own in cells.items())
