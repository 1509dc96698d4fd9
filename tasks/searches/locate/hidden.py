"""Finds a fault that taps hide, by running pieces of the model with no taps inside them."""

import contextlib
from collections.abc import Iterator, Sequence

from opgap.artifacts.report.schema import Cause, Culprit
from opgap.artifacts.store.results import Compared
from opgap.tasks.engine.blame.naming import culprit_of
from opgap.tasks.searches.locate.pieces import Pieces
from opgap.tasks.searches.subsets import Found, OutOfTime, smallest_subset
from opgap.tasks.stages.work import Work

_ADVICE = "Run 'opgap fix' to part them, and 'opgap repro' to report them."


def locate_hidden(work: Work, compared: Compared, is_blind: bool) -> Compared:
    """`is_blind` says that no set of taps showed the gap. Else large groups are narrowed down."""
    vague = [it for it in compared.culprits if it.cause == "interaction" and len(it.handles) > 2]
    # A piece would miss the limit through its precision alone, which is known already.
    is_noise = any(it.cause in ("quantization", "overflow") for it in compared.culprits[:1])
    is_wanted = (is_blind and not is_noise) or (vague and not is_blind)
    if compared.verdict == "pass" or not (is_wanted and work.context.search_seconds):
        return compared
    work.tell("taps hide the fault, so pieces of the model are tried without them")
    pieces = Pieces(work, compared.worst_sample)
    units, found = pieces.units(), []
    spans = [(min(it.handles), max(it.handles)) for it in vague]
    with contextlib.suppress(OutOfTime):
        for low, high in [(units[0], units[-1])] if is_blind else spans:
            for fault in _each_fault(pieces, [unit for unit in units if low <= unit <= high]):
                found.append(_describe(pieces, fault, compared))
    update: dict[str, object] = {"trials": tuple(pieces.trials)}
    if pieces.is_out_of_time:
        note = "The search for what taps hide ran out of time. Raise 'search_s'."
        update["warnings"] = (*compared.warnings, note)
    if found:
        named = {handle for culprit in found for handle in culprit.handles}
        others = (it for it in compared.culprits if named.isdisjoint(it.handles))
        update |= {"culprits": (*found, *(() if is_blind else others)), "has_pictures": False}
    return compared.model_copy(update=update)


def _each_fault(pieces: Pieces, units: Sequence[int]) -> Iterator[Found]:
    while found := smallest_subset(units, lambda handles: pieces.run(handles).is_gap):
        yield found
        units = [unit for unit in units if unit not in found.items]
        if not (units and pieces.run(units).is_gap):
            return


def _describe(pieces: Pieces, found: Found, compared: Compared) -> Culprit:
    progress = pieces.run(found.items).progress
    assert progress and progress.gap  # noqa: PT018
    problem = next(output.problem for output in progress.gap.outputs if output.problem)
    is_alone = len(found.items) == 1
    who = "It is wrong on its own" if is_alone else "They are wrong only together"
    if not found.is_minimal:
        who = "Time ran out, and the fault is among these"
    finding = f"{who}, cut out of the model and run without taps: {problem}."
    cause: Cause = "backend" if is_alone else "interaction"
    culprit = culprit_of(
        pieces.operators, found.items, cause, finding, _ADVICE, compared.worst_sample
    )
    failing = tuple(size.dims for size in compared.sizes if size.verdict == "gap")
    return culprit.model_copy(update={"sizes": failing, "is_cut_out": True})
