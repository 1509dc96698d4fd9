"""Tries changes until a cell passes on the real backend, then undoes those that it can spare."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence

from opgap.artifacts.files import GAPS
from opgap.artifacts.report.cures import Cure
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import GapRow
from opgap.configs.overrides import HALF
from opgap.tasks.searches.cure.attempts import Aim, Attempt, Attempts, Moves
from opgap.tasks.searches.cure.changes import Move, describe_moves, with_moves
from opgap.tasks.searches.cure.confirming import Confirming
from opgap.tasks.searches.cure.proposals import Situation
from opgap.tasks.searches.deadline import OutOfTime
from opgap.tasks.searches.subsets import shortest_prefix

_MOST_ROUNDS = 8
_MOST_LAYERS_UNDONE_SINGLY = 6


class CureSearch:
    def __init__(self, attempts: Attempts, keep: Callable[[Attempt, Cure], object]) -> None:
        """`keep` is given the best so far, before each lowering that may take long."""
        self._attempts, self._work, self._cell = attempts, attempts.work, attempts.cell
        exported = self._work.stored.exported
        attempts.unseen = frozenset(range(exported.given_samples)).difference(exported.open_samples)
        self._confirming = Confirming(attempts)
        self._best = self._kept = attempts.unchanged
        self._keep, attempts.before_lowering = keep, self._keep_the_best

    def _keep_the_best(self) -> None:
        if (best := self._best) is not self._kept and best.moves:
            changes = describe_moves(self._work.cell.backend, best.moves, self._attempts.operators)
            self._keep(
                best,
                Cure(
                    changes=changes, before=self._cell.standing, attempts=len(self._attempts.made)
                ),
            )
        self._kept = best

    def run(self) -> tuple[Attempt, Cure]:
        notes = [*self._out_of_reach()]
        if not notes:
            self._search()
        attempts, best = self._attempts, self._best
        lowered = [it for it in attempts.made.values() if it.moves and it.applies]
        if not (notes or lowered or self._confirming.simulated or best.passes):
            notes.append(self._why_nothing_applies())
        return best, Cure(
            changes=describe_moves(self._work.cell.backend, best.moves, attempts.operators),
            before=self._cell.standing,
            attempts=len({it.moves for it in lowered}),
            simulated_trials=len(self._confirming.simulated),
            is_out_of_time=attempts.deadline.was_missed,
            notes=(*notes, *self._confirming.notes),
            front=self._confirming.front([attempts.unchanged, *lowered]),
            max_bytes=attempts.max_bytes,
            unseen_samples=attempts.uncalibrated(best.moves, attempts.unseen) if best.moves else (),
        )

    def _why_nothing_applies(self) -> str:
        causes, stored = {it.cause for it in self._cell.culprits}, self._work.stored
        if causes & {"quantization", "overflow"} and not stored.lowering.can_quantize_layers:
            if stored.exported.reference_precision != "float32":
                return "The model came in a low precision, so there is no float one to start from."
            return (
                "Its precision was set by training, a cast or steps that opgap cannot repeat."
                " Change that for the culprits in your own code."
            )
        if "export" in causes:
            return (
                "The program is wrong before any lowering, so the model's own code has to change."
            )
        if not causes:
            return "No operator was located, so there is none to change."
        return "The culprits can neither leave the backend nor be written another way."

    def _out_of_reach(self) -> list[str]:
        return [
            f"The float model misses the limit of {it.name} too, so no precision can meet it."
            for it in self._cell.metrics
            if it.bound is not None and it.reference is not None and not it.holds
            if (it.reference > it.bound if it.lower_is_better else it.reference < it.bound)
        ]

    def _search(self) -> None:
        with contextlib.suppress(OutOfTime):
            self._climb(self._best)
            self._undo_spare_moves()
            if not self._best.passes:
                self._until_one_passes(self._confirming.last_resort())
        found = self._best
        if found.is_result or not (found.passes and self._attempts.unseen):
            return
        # The same program, so this only runs it.
        if not self._attempts.lower(found.moves, frozenset()).passes:
            self._work.tell(
                "that fails on the samples that were set aside, so they join the search"
            )
            self._attempts.unseen = frozenset()
            with contextlib.suppress(OutOfTime):
                self._best = self._attempt(found.moves, "culprits")
                self._climb(self._best)
                self._undo_spare_moves()

    def _needed_samples(self) -> Collection[int]:
        """Those that a search by lowering cannot do without."""
        # A size's verdict can rest on the sizes that ran before it.
        if self._cell.sizes:
            return self._attempts.every_sample
        compared = self._work.progress.gap
        needed = {it.sample for it in self._cell.culprits if it.cause != "quantization"}
        return needed | ({compared.worst_sample} if compared else set())

    def _climb(self, current: Attempt) -> None:
        for _ in range(_MOST_ROUNDS):
            if not current.is_explained:
                current = self._attempt(current.moves, "culprits")
            if current.passes:
                # As after an error that came by chance.
                self._best = current
                return
            is_simulated = self._confirming.applies_to(current)
            tried = (
                self._until_one_passes(self._confirming.run(current))
                if is_simulated
                else self._propose(current)
            )
            if self._best.passes or (is_simulated and self._attempts.max_bytes):
                return
            # In fp16 there is nothing left to give more bits to.
            tried = [it for it in tried if it.applies and Move(HALF, ()) not in it.moves]
            if tried := [it for it in tried if it.cell or not is_simulated]:
                current = max(tried, key=lambda attempt: attempt.rank)
            elif not is_simulated:
                return

    def _until_one_passes(self, attempts: Iterable[Attempt]) -> list[Attempt]:
        tried = []
        for attempt in attempts:
            tried.append(attempt)
            self._best = max(self._best, attempt, key=lambda it: it.rank)
            if attempt.passes:
                break
        return tried

    def _propose(self, current: Attempt) -> list[Attempt]:
        tried = []
        for further in self._situation(current).proposals():
            tried.append(self._attempt(with_moves(current.moves, further)))
            self._best = max(self._best, tried[-1], key=lambda attempt: attempt.rank)
            # Or it runs now, and what is wrong with it is another fault.
            if tried[-1].passes or (tried[-1].cell and not current.cell):
                break
        return tried

    def _undo_spare_moves(self) -> None:
        def suffices(moves: Sequence[Move]) -> bool:
            attempt = self._attempt(tuple(moves))
            self._best = attempt if attempt.passes else self._best
            return attempt.passes

        found = self._best.moves
        if self._best.is_result or self._confirming.simulated or not (found and self._best.passes):
            return
        # They are in the order of their weight, so a bisection drops the light ones at once.
        count = shortest_prefix(range(len(found)), lambda kept: suffices(found[: len(kept)]))
        finer = [move for move in found[:count] if move.way in self._work.cell.backend.finer_ways]
        # Each costs a lowering, and shaving many leaves no margin for the samples set aside.
        kept = finer if len(finer) > _MOST_LAYERS_UNDONE_SINGLY else ()
        for move in reversed([move for move in found[: count - 1] if move not in kept]):
            suffices([other for other in self._best.moves if other != move])

    def _situation(self, attempt: Attempt) -> Situation:
        compared = attempt.work.progress.gap if attempt.work else None
        gaps = read_rows(self._work.context.store.path(compared, GAPS), GapRow) if compared else []
        return Situation(
            self._work.cell.backend,
            self._attempts.operators,
            attempt.moves,
            attempt.culprits,
            gaps,
            self._attempts.limit_db(self._attempts.unseen),
            attempt.failure,
        )

    def _attempt(self, moves: Moves, aim: Aim = "verdict") -> Attempt:
        self._attempts.unseen = self._attempts.unseen.difference(self._needed_samples())
        return self._attempts.make(moves, aim)
