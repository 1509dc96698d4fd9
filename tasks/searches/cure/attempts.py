"""Lowers a cell with some changes, and runs it on its own backend and device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from opgap.artifacts.report.cures import Cure
from opgap.artifacts.report.schema import CellReport, Culprit
from opgap.artifacts.report.wording import verdict_text
from opgap.artifacts.runs.progress import report_cell
from opgap.configs.backend_target import BackendTarget
from opgap.tasks.searches.cure.changes import Move, amend, describe_moves
from opgap.tasks.searches.deadline import Deadline
from opgap.tasks.searches.fixed_sizes import SIZES
from opgap.tasks.searches.locate.diagnosis import diagnose
from opgap.tasks.searches.locate.steps import STEPS
from opgap.tasks.searches.locate.taps import TAPS
from opgap.tasks.stages.driver import run_trial
from opgap.tasks.stages.work import Work
from opgap.tasks.workers.messages import Blame

Moves = tuple[Move, ...]
Aim = Literal["verdict", "culprits", "result"]
"""The last is expected to pass, and is taken as far as a cell of the new run has to be."""
# What the search has not seen can be a little worse than what it has.
_MARGIN_DB = 1.0


@dataclass(frozen=True)
class Attempt:
    moves: Moves
    work: Work | None
    """None if a stage failed."""
    cell: CellReport | None = None
    culprits: Sequence[Culprit] = ()
    applies: bool = True
    failure: str = ""
    is_too_large: bool = False
    aim: Aim = "verdict"

    @property
    def passes(self) -> bool:
        if self.cell is None or self.is_too_large:
            return False
        unseen = self.cell.cure.unseen if self.cell.cure and self.is_result else None
        return self.cell.verdict == "pass" and all(
            it.holds for it in (unseen.metrics if unseen else ())
        )

    @property
    def is_explained(self) -> bool:
        return self.aim != "verdict" and bool(self.cell or self.culprits)

    @property
    def is_result(self) -> bool:
        return self.aim == "result"

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, float]:
        cell = self.cell
        sqnr_db = cell.lowest_db if cell else None
        sqnr_db = cell.generation.level_db if cell and cell.generation else sqnr_db
        level = -math.inf if sqnr_db is None else round(sqnr_db, 1)
        is_pass = cell is not None and cell.verdict == "pass"
        return self.passes, cell is not None, not self.is_too_large, is_pass, level


class Attempts:
    def __init__(self, work: Work, max_bytes: int | None, threads: int) -> None:
        self.work, self.max_bytes, self.threads = work, max_bytes, threads
        self.cell = report_cell(work.context.store, work.cell, work.progress)
        self.operators = {row.debug_handle: row for row in work.stored.operators()}
        self.every_sample = frozenset(work.stored.exported.samples_at(None))
        self.unseen = frozenset[int]()
        """The samples that are set aside."""
        self.made: dict[tuple[frozenset[Move], frozenset[int], Aim], Attempt] = {}
        self.before_lowering: Callable[[], None] = lambda: None
        self.deadline = Deadline(work.context.search_seconds)
        has_fault = any(culprit.cause != "quantization" for culprit in self.cell.culprits)
        shows = self.cell.error or any(output.problem for output in self.cell.outputs)
        self._needs_taps = has_fault and bool(
            self.cell.generation or self.cell.metrics or not shows
        )
        """The outputs may meet their limits with the fault still there."""

    @property
    def unchanged(self) -> Attempt:
        error = self.work.progress.error
        ran = self._ran((), self.work) if self.work.progress.gap else Attempt((), None)
        return replace(
            ran, culprits=self.cell.culprits, aim="culprits", failure=error.message if error else ""
        )

    def limit_db(self, unseen: frozenset[int]) -> float:
        is_noise = any(culprit.cause == "quantization" for culprit in self.cell.culprits)
        return self.cell.limit_db + (_MARGIN_DB if unseen and is_noise else 0.0)

    def target_with(self, moves: Moves) -> BackendTarget:
        target = self.work.cell.backend
        return amend(target, moves, self.operators, (), target.float_needs_cpu).for_model("")

    def uncalibrated(self, moves: Moves, samples: frozenset[int]) -> tuple[int, ...]:
        """Those among them that the program with these moves is not calibrated on."""
        target, exported = self.target_with(moves), self.work.stored.exported
        is_calibrated = target.is_calibrated and not target.quantizes_only_layers
        reads_them = is_calibrated or target.spares_samples
        borrows = reads_them and not exported.inputs.calibration_samples
        seen = exported.calibration(target.spares_samples)[1] if borrows else ()
        model = self.work.cell.model
        is_same = reads_them and {*model.calibration} & {*model.inputs}
        return () if is_same else tuple(sorted(samples.difference(seen)))

    def make(self, moves: Moves, aim: Aim = "verdict") -> Attempt:
        """A result runs on the unseen samples too."""
        key = frozenset(moves), self.unseen, aim
        if key not in self.made:
            self.deadline.require_time()
            self.before_lowering()
            attempt = self.made[key] = self.lower(moves, self.unseen, aim)
            self.work.tell(self._news(attempt, aim))
        return self.made[key]

    def lower(self, moves: Moves, unseen: frozenset[int], aim: Aim = "verdict") -> Attempt:
        work, left_out = self.work, frozenset() if aim == "result" else unseen
        cell = replace(
            work.cell, target=self.target_with(moves), own_limit_db=self.limit_db(left_out)
        )
        apart = self.uncalibrated(moves, unseen - left_out)
        cure = Cure(changes=(), before=self.cell.standing, attempts=0, unseen_samples=apart)
        trial = replace(
            work.within(search_seconds=max(self.deadline.seconds_left, 1)),
            cells=(cell,),
            progress=work.progress.before("partition").model_copy(update={"cure": cure}),
            wants_taps=aim != "verdict" or self._needs_taps,
            samples=self.every_sample - left_out,
        )
        # A result that fails is dropped, so it needs no explanation.
        taps = replace(TAPS, is_needed=lambda it: TAPS.is_due(it) and it.progress.verdict == "pass")
        trial = run_trial(trial, taps if aim == "result" else TAPS, STEPS, SIZES)
        if failure := trial.failure and (diagnose(trial) if aim == "culprits" else trial.failure):
            culprits = failure.diagnosis.culprits if failure.diagnosis else ()
            applies = failure.blame is not Blame.SETTING
            return Attempt(moves, None, None, culprits, applies, failure.message, aim=aim)
        return replace(self._ran(moves, trial), aim=aim)

    def _ran(self, moves: Moves, work: Work) -> Attempt:
        cell = report_cell(work.context.store, work.cell, work.progress)
        is_too_large = (cell.program_bytes or 0) > (self.max_bytes or math.inf)
        return Attempt(moves, work, cell, cell.culprits, is_too_large=is_too_large)

    def _news(self, attempt: Attempt, aim: Aim) -> str:
        if aim == "culprits":
            return f"{len(attempt.culprits)} culprit(s) are left"
        outcome = "error" if attempt.applies else "does not apply"
        outcome = verdict_text(attempt.cell) if attempt.cell else outcome
        changes = describe_moves(self.work.cell.backend, attempt.moves, self.operators)
        return f"{' '.join(changes)} -> {outcome}{', too large' * attempt.is_too_large}"
