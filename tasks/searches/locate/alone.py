"""Runs each operator that taps accuse on its own. One that is right there is only a victim."""

import contextlib

from opgap.artifacts.report.schema import Culprit
from opgap.artifacts.report.wording import culprit_text
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.results import Compared
from opgap.artifacts.tables.placement import Placement
from opgap.configs.backend_target import BackendTarget
from opgap.configs.errors import Unavailable
from opgap.tasks.searches.deadline import Deadline, OutOfTime
from opgap.tasks.searches.locate.hidden import each_fault
from opgap.tasks.searches.locate.pieces import Pieces
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.failure import StageFailed, as_stage_failure
from opgap.tasks.stages.work import Work

_RIGHT_ALONE = "On its own it is right. What makes it wrong inside the model was not located."
_ADVICE = "Run 'opgap repro' to look for the operators that it needs to go wrong."


def has_suspects(work: Work) -> bool:
    compared = work.progress.gap
    can_cut = isinstance(work.cell.target, BackendTarget) and work.context.search_seconds
    return bool(compared and can_cut and any(map(_is_suspect, compared.culprits)))


def _is_suspect(culprit: Culprit) -> bool:
    return culprit.blames_a_kernel and culprit.fails_alone is None


def try_alone(work: Work) -> Progress:
    try:
        compared = _with_culprits_tried(work)
    except (StageFailed, Unavailable, OSError) as error:
        # The verdict stands without it.
        why = as_stage_failure(error).summary
        compared = work.stored.compared.warning(f"The culprits could not be tried alone: {why}")
    return work.progress.model_copy(update={"gap": compared})


def _with_culprits_tried(work: Work) -> Compared:
    compared, inquiry = work.stored.compared, _Inquiry(work)
    culprits = [inquiry.tried(it) if _is_suspect(it) else it for it in compared.culprits]
    if cleared := [it for it in culprits if it.is_hidden and it.fails_alone is False]:
        culprits = [it for it in culprits if it not in cleared]
        compared = _without(compared, cleared[0], is_pass=not culprits)
    victims = [it for it in culprits if it.fails_alone is False]
    if victims and (found := inquiry.accomplices(victims[0], culprits)):
        at = culprits.index(victims[0])
        culprits = [*culprits[:at], *found, *(it for it in culprits[at:] if it not in victims)]
        compared = compared.model_copy(update={"has_pictures": False})
    if inquiry.deadline.was_missed:
        compared = compared.warning(
            "Not every culprit was run on its own in time. Raise 'search_s'."
        )
    trials = (*compared.trials, *(it for each in inquiry.pieces.values() for it in each.trials))
    return compared.model_copy(update={"culprits": tuple(culprits), "trials": trials})


def _without(compared: Compared, cleared: Culprit, is_pass: bool) -> Compared:
    """Neither the outputs nor its own kernel confirm it."""
    passing = {"verdict": "pass", "failing_samples": ()} if is_pass else {}
    return compared.model_copy(update={"has_pictures": False, **passing}).warning(
        f"The tensor of {culprit_text(cleared)} is wrong beyond rounding, though the outputs pass"
        " and it is right outside the model."
    )


class _Inquiry:
    def __init__(self, work: Work) -> None:
        self._work, self.deadline = work.within(taps="all"), Deadline(work.context.search_seconds)
        self.pieces: dict[tuple[int, bool], Pieces] = {}

    def tried(self, culprit: Culprit) -> Culprit:
        pieces = self._pieces(culprit.sample, with_taps=True)
        handles = pieces.spanned_by(culprit)
        try:
            result = pieces.run(handles)
        except OutOfTime:
            return culprit
        if result.progress is None:
            return culprit
        if result.has_fault:
            return pieces.with_layout(culprit.model_copy(update={"fails_alone": True}), handles)
        if self._work.cell.target.known_fault(culprit.ops):
            return culprit
        if result.progress.partition and result.progress.partition.partitions:
            # A partitioner may take alone what it leaves inside a loop. That is another kernel.
            places = self._work.stored.placements()
            if all(places.get(it, Placement()).partition is None for it in handles):
                return culprit
        update = {
            "cause": "interaction",
            "fails_alone": False,
            "finding": f"{culprit.finding} {_RIGHT_ALONE}",
            "advice": _ADVICE,
        }
        return culprit.model_copy(update=update)

    def accomplices(self, victim: Culprit, culprits: list[Culprit]) -> list[Culprit]:
        """The fewest operators that are wrong together, of those that are not wrong alone."""
        work, found = self._work, list[Culprit]()
        work.tell("a culprit is right alone, so larger pieces of the model are tried")
        precision = work.stored.criteria.precision
        pieces = self._pieces(victim.sample, with_taps=not precision.is_full)
        guilty = {handle for it in culprits if it.fails_alone for handle in it.handles}
        units = [unit for unit in pieces.units() if unit not in guilty]
        with contextlib.suppress(OutOfTime):
            found.extend(each_fault(pieces, units, work.stored.compared))
        return [it.model_copy(update={"first_call": victim.first_call}) for it in found]

    def _pieces(self, sample: int, with_taps: bool) -> Pieces:
        if (sample, with_taps) not in self.pieces:
            pieces = Pieces(self._work, sample, with_taps=with_taps, deadline=self.deadline)
            self.pieces[sample, with_taps] = pieces
        return self.pieces[sample, with_taps]


ALONE = Task("alone", try_alone, has_suspects)
