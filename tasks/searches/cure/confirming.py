"""Lowers what a search in PyTorch proposes, until the backend confirms one."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from opgap.artifacts.report.cures import FrontPoint
from opgap.artifacts.report.wording import metric_text
from opgap.configs.overrides import HALF
from opgap.tasks.searches.cure.attempts import Attempt, Attempts
from opgap.tasks.searches.cure.changes import Move, summarize_moves
from opgap.tasks.searches.cure.plan import Candidate, Goal
from opgap.tasks.stages.execute.timing import timed
from opgap.tasks.stages.failure import attempt
from opgap.tasks.stages.pool import InWorker

if TYPE_CHECKING:
    from opgap.tasks.searches.cure import job
else:
    job = InWorker("opgap.tasks.searches.cure.job")

_DISAGREEMENT_DB = 4.0
_SHARE_OF_TIME = 0.4


class Confirming:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._half: Candidate | None = None
        self.simulated: Sequence[Candidate] = ()
        self.notes: list[str] = []
        self.has_run = False

    def applies_to(self, current: Attempt) -> bool:
        """The precision is among the causes, and opgap can quantize the model again."""
        can_quantize = self._attempts.work.stored.lowering.can_quantize_layers
        return can_quantize and not self.has_run and _is_noisy(current)

    def run(self, start: Attempt, may_guess: bool = True) -> Iterator[Attempt]:
        attempts, work, self.has_run = self._attempts, self._attempts.work, True
        assert start.cell is not None
        goal = Goal(
            taken=start.moves,
            fails=start.cell.verdict != "pass",
            samples=tuple(sorted(attempts.every_sample - self._attempts.unseen)),
            max_bytes=attempts.max_bytes,
            seconds=_SHARE_OF_TIME * attempts.deadline.seconds_left,
            threads=attempts.threads,
            may_guess=may_guess,
        )
        work.tell("searching in PyTorch")
        plan, failure = attempt(lambda: work.run("simulation", job.simulate, goal))
        if plan is None:
            self._note(f"It cannot be simulated, so each trial is a lowering. {failure}")
            return
        self.simulated, excess = plan.simulated, 0
        self.notes += plan.notes
        self._half = next((it for it in plan.to_lower if Move(HALF, ()) in it.moves), None)
        work.tell(f"{len(plan.simulated)} trial(s) in PyTorch. Lowering the choice")
        for candidate in plan.to_lower:
            is_too_large = excess and candidate.size + excess > (attempts.max_bytes or 0)
            if candidate.moves == start.moves or is_too_large:
                continue
            yield (made := self._lower(candidate))
            if made.cell and not (_is_noisy(made) or made.is_too_large):
                self._note(
                    "The backend has a fault that no simulation shows, so each trial is a lowering."
                )
                return
            if made.is_too_large and made.cell and made.cell.program_bytes:
                excess = made.cell.program_bytes - candidate.size
            elif attempts.max_bytes and made.cell:
                # All that is left is smaller, and so worse.
                return
            elif candidate.passes or candidate.figure is None:
                self._explain(candidate, made)
            if candidate.is_guess:
                yield from self.run(start, may_guess=False)
                return

    def last_resort(self) -> Iterator[Attempt]:
        if self._half:
            yield self._lower(self._half)

    def _lower(self, candidate: Candidate) -> Attempt:
        if candidate is self._half:
            precision = self._attempts.work.cell.target.precision
            self._note(f"No change in {precision} met the limits, so fp16 was tried.")
        return self._attempts.make(candidate.moves, "result")

    def front(self, lowered: Sequence[Attempt]) -> tuple[FrontPoint, ...]:
        if not self.simulated:
            return ()
        operators, best = self._attempts.operators, float("-inf")
        cells = {frozenset(it.moves): (it, it.cell) for it in lowered if it.cell}
        points = [
            FrontPoint(
                program_bytes=cell.program_bytes,
                figure=cell.figure[1],
                passes=cell.verdict == "pass",
                is_lowered=True,
                latency_ms=self._latency_ms(made),
                what=summarize_moves(made.moves, operators),
            )
            for made, cell in cells.values()
            if cell.program_bytes
        ]
        for it in sorted(self.simulated, key=lambda it: (it.size, -it.level_db)):
            if it.level_db > best:
                best, what = it.level_db, summarize_moves(it.moves, operators)
                point = {"program_bytes": it.size, "figure": it.figure, "passes": it.passes}
                points.append(FrontPoint(**point, is_lowered=False, what=what))
        return tuple(sorted(points, key=lambda it: it.program_bytes))

    def _latency_ms(self, made: Attempt) -> float | None:
        executed = timed(made.work).execute if made.work else None
        return executed.shipped.latency_ms if executed else None

    def _explain(self, candidate: Candidate, made: Attempt) -> None:
        """Why the backend does not confirm a candidate."""
        if made.work is None or made.cell is None:
            self._note(f"The backend cannot run what was chosen: {made.failure.splitlines()[0]}")
            return
        compared, (name, figure) = made.work.stored.compared, made.cell.figure
        pairs = [
            (it, compared.by_sample[at])
            for at, it in candidate.by_sample.items()
            if at in compared.by_sample
        ]
        losses = [ours - (-200 if theirs is None else theirs) for ours, theirs in pairs]
        is_lower = bool(losses) and fmean(losses) > _DISAGREEMENT_DB
        fails_on_seen = (
            not made.cell.metrics and {*compared.failing_samples} - self._attempts.unseen
        )
        if candidate.figure is not None and (is_lower or fails_on_seen):
            self._note(
                f"The backend disagrees with the simulation ({name}: {metric_text(figure)}, against"
                f" {metric_text(candidate.figure)}), so the search went on by lowering."
            )
        elif self._attempts.unseen and not fails_on_seen:
            self._note(
                "A program failed on the samples that were set aside, so they joined the search."
            )
            self._attempts.unseen = frozenset()

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self._attempts.work.tell(text)


def _is_noisy(attempt: Attempt) -> bool:
    causes = {culprit.cause for culprit in attempt.culprits}
    is_bias = any(it.cause == "overflow" and not it.overflow_value for it in attempt.culprits)
    return attempt.cell is not None and ("quantization" in causes or is_bias or not causes)
