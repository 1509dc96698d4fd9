"""Tries changes on the real backend until a cell passes, then undoes those that it can spare."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opgap.artifacts.files import GAPS
from opgap.artifacts.report.schema import Culprit, Cure
from opgap.artifacts.report.wording import decibels, kl_text
from opgap.artifacts.runs.progress import Progress, report_cell
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import GapRow
from opgap.tasks.searches.cure.changes import Move, amend, describe_moves, with_moves
from opgap.tasks.searches.cure.proposals import Situation
from opgap.tasks.searches.fixed_sizes import has_other_sizes, try_other_sizes
from opgap.tasks.searches.locate.diagnosis import diagnose
from opgap.tasks.searches.locate.steps import compare_steps, has_own_steps
from opgap.tasks.searches.locate.taps import with_tensors
from opgap.tasks.searches.subsets import OutOfTime, shortest_prefix
from opgap.tasks.searches.trials import run_stages
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.work import Work
from opgap.tasks.workers.messages import Blame

_MOST_ROUNDS = 8
_MOST_LAYERS_UNDONE_SINGLY = 6
# What the search has not seen can be a little worse than what it has.
_MARGIN_DB = 1.0
Moves = tuple[Move, ...]


@dataclass(frozen=True)
class Attempt:
    moves: Moves
    progress: Progress | None
    """None if a stage failed."""
    culprits: Sequence[Culprit] = ()
    applies: bool = True
    failure: str = ""

    @property
    def passes(self) -> bool:
        return self.progress is not None and self.progress.verdict == "pass"

    @property
    def rank(self) -> tuple[bool, bool, float]:
        compared = self.progress.gap if self.progress else None
        sqnr_db = compared.sqnr_db if compared else None
        sqnr_db = compared.generation.level_db if compared and compared.generation else sqnr_db
        return (
            self.passes,
            compared is not None,
            -math.inf if sqnr_db is None else round(sqnr_db, 1),
        )


class CureSearch:
    def __init__(self, work: Work) -> None:
        progress, store = work.progress, work.context.store
        self._work, self._cell = work, report_cell(store, work.cell, progress)
        self.operators = {row.debug_handle: row for row in work.stored.operators()}
        self._deadline = time.monotonic() + work.context.search_seconds
        self._all = frozenset(work.stored.exported.samples_at(None))
        self._unseen = self._set_aside()
        self._attempts: dict[tuple[frozenset[Move], frozenset[int], bool], Attempt] = {}
        failure = progress.error.message if progress.error else ""
        self._best = Attempt(
            (), progress if progress.gap else None, self._cell.culprits, failure=failure
        )
        self._is_out_of_time = False
        has_fault = any(culprit.cause != "quantization" for culprit in self._cell.culprits)
        self._needs_taps = has_fault and self._cell.generation is not None
        """Tokens may meet their limits with the fault still there."""

    def run(self) -> tuple[Moves, Cure]:
        with contextlib.suppress(OutOfTime):
            self._climb(self._best)
            self._undo_spare_moves()
        found, unseen = self._best, self._unseen
        # The same program, so this only runs it.
        if found.passes and unseen and not self._lower(found.moves, self._all, False).passes:
            self._work.tell(
                "that fails on the samples that were set aside, so they join the search"
            )
            self._unseen = frozenset()
            with contextlib.suppress(OutOfTime):
                self._best = self._attempt(found.moves, explains=True)
                self._climb(self._best)
                self._undo_spare_moves()
        return self._best.moves, Cure(
            changes=describe_moves(self._work.cell.backend, self._best.moves, self.operators),
            before=self._cell.standing,
            attempts=len({it.moves for it in self._attempts.values() if it.moves and it.applies}),
            is_out_of_time=self._is_out_of_time,
            unseen_samples=tuple(sorted(self._unseen)) if self._best.moves else (),
        )

    def _set_aside(self) -> frozenset[int]:
        """Every second sample, but none that is needed to see a fault."""
        compared = self._work.progress.gap
        # A size's verdict can rest on the sizes that ran before it.
        if self._cell.sizes:
            return frozenset()
        needed = {it.sample for it in self._cell.culprits if it.cause != "quantization"}
        return frozenset(
            sorted(self._all - needed - {compared.worst_sample if compared else 0})[::2]
        )

    def _climb(self, current: Attempt) -> None:
        for _ in range(_MOST_ROUNDS):
            if not current.culprits:
                current = self._attempt(current.moves, explains=True)
            if current.passes:
                # As after an error that came by chance.
                self._best = current
                return
            tried = []
            for further in self._situation(current).proposals():
                tried.append(self._attempt(with_moves(current.moves, further)))
                self._best = max(self._best, tried[-1], key=lambda attempt: attempt.rank)
                if tried[-1].passes:
                    return
                # It runs now, and what is wrong with it is another fault.
                if tried[-1].progress and not current.progress:
                    break
            if not (tried := [attempt for attempt in tried if attempt.applies]):
                return
            current = replace(max(tried, key=lambda attempt: attempt.rank), culprits=())

    def _undo_spare_moves(self) -> None:
        def suffices(moves: Sequence[Move]) -> bool:
            attempt = self._attempt(tuple(moves))
            self._best = attempt if attempt.passes else self._best
            return attempt.passes

        found = self._best.moves
        if not (found and self._best.passes):
            return
        # They are in the order of their weight, so a bisection drops the light ones at once.
        count = shortest_prefix(range(len(found)), lambda kept: suffices(found[: len(kept)]))
        finer = [move for move in found[:count] if move.way in self._work.cell.backend.finer_ways]
        # Each costs a lowering, and shaving many leaves no margin for the samples set aside.
        kept = finer if len(finer) > _MOST_LAYERS_UNDONE_SINGLY else ()
        for move in reversed([move for move in found[: count - 1] if move not in kept]):
            suffices([other for other in self._best.moves if other != move])

    def _situation(self, attempt: Attempt) -> Situation:
        compared = attempt.progress.gap if attempt.progress else None
        gaps = read_rows(self._work.context.store.path(compared, GAPS), GapRow) if compared else []
        target, limit_db = self._work.cell.backend, self._limit_db(self._unseen)
        return Situation(
            target, self.operators, attempt.moves, attempt.culprits, gaps, limit_db, attempt.failure
        )

    def _limit_db(self, unseen: frozenset[int]) -> float:
        is_noise = any(culprit.cause == "quantization" for culprit in self._cell.culprits)
        return self._cell.limit_db + (_MARGIN_DB if unseen and is_noise else 0.0)

    def _attempt(self, moves: Moves, explains: bool = False) -> Attempt:
        key = frozenset(moves), self._unseen, explains
        if key not in self._attempts:
            self._is_out_of_time = time.monotonic() > self._deadline
            if self._is_out_of_time:
                raise OutOfTime
            attempt = self._attempts[key] = self._lower(moves, self._all - self._unseen, explains)
            self._work.tell(self._news(attempt, explains))
        return self._attempts[key]

    def _lower(self, moves: Moves, samples: frozenset[int], explains: bool) -> Attempt:
        work = self._work
        target = amend(
            work.cell.backend, moves, self.operators, (), work.cell.backend.float_needs_cpu
        )
        cell = replace(work.cell, target=target, own_limit_db=self._limit_db(self._all - samples))
        start = work.progress.before("partition")
        context = replace(work.context, search_seconds=max(self._deadline - time.monotonic(), 1))
        trial = replace(
            work,
            context=context,
            cells=(cell,),
            progress=start,
            wants_taps=explains or self._needs_taps,
            samples=samples,
        )
        trial = with_tensors(run_stages(trial))
        trial = replace(trial, progress=compare_steps(trial)) if has_own_steps(trial) else trial
        failure = trial.failure and (diagnose(trial) if explains else trial.failure)
        try:
            progress = try_other_sizes(trial) if has_other_sizes(trial) else trial.progress
        except StageFailed as at_another_size:
            if at_another_size.is_environmental:
                raise
            failure = at_another_size
        if failure:
            culprits = failure.diagnosis.culprits if failure.diagnosis else ()
            return Attempt(
                moves, None, culprits, failure.blame is not Blame.SETTING, failure.message
            )
        return Attempt(moves, progress, progress.gap.culprits if progress.gap else ())

    def _news(self, attempt: Attempt, explains: bool) -> str:
        if explains:
            return f"{len(attempt.culprits)} culprit(s) are left"
        compared = attempt.progress.gap if attempt.progress else None
        outcome = "error" if attempt.applies else "does not apply"
        outcome = f"{compared.verdict}, SQNR {decibels(compared.sqnr_db)}" if compared else outcome
        if compared and compared.generation:
            outcome = f"{compared.verdict}, KL {kl_text(compared.generation.kl)}"
        changes = describe_moves(self._work.cell.backend, attempt.moves, self.operators)
        return f"{' '.join(changes)} -> {outcome}"
