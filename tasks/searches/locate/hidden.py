"""Finds a fault that taps hide, by running pieces of the model with no taps inside them."""

import contextlib
from collections.abc import Iterator, Sequence

from opgap.artifacts.report.schema import Cause, Culprit
from opgap.artifacts.report.wording import short_source
from opgap.artifacts.store.results import Compared
from opgap.tasks.searches.deadline import OutOfTime
from opgap.tasks.searches.locate.pieces import Pieces
from opgap.tasks.searches.subsets import Subset, smallest_subset
from opgap.tasks.stages.work import Work

_ADVICE = "Run 'opgap fix' for a workaround, and 'opgap repro' to report it."


def locate_hidden(work: Work, compared: Compared, is_blind: bool) -> Compared:
    """`is_blind` says that no set of taps showed the gap. Else large groups are narrowed down."""
    vague = [it for it in compared.culprits if it.cause == "interaction" and len(it.handles) > 2]
    # A piece would miss the limit through its precision alone, which is known already.
    is_noise = any(it.cause in ("quantization", "overflow") for it in compared.culprits[:1])
    is_wanted = (is_blind and not is_noise) or (vague and not is_blind)
    if compared.verdict == "pass" or not (is_wanted and work.context.search_seconds):
        return compared
    work.tell("reading intermediate tensors hides the fault, so pieces of the model are tried")
    pieces = Pieces(work, compared.worst_sample)
    units, found = pieces.units(), list[Culprit]()
    spans = [(min(it.handles), max(it.handles)) for it in vague]
    with contextlib.suppress(OutOfTime):
        for low, high in [(units[0], units[-1])] if is_blind else spans:
            found.extend(each_fault(pieces, [it for it in units if low <= it <= high], compared))
    update: dict[str, object] = {"trials": tuple(pieces.trials)}
    if pieces.deadline.was_missed:
        note = (
            "The fault disappears when opgap reads intermediate tensors. The search for it stopped"
            f" after {work.context.search_seconds:g} s. Raise 'search_s'."
        )
        update["warnings"] = (*compared.warnings, note)
    if found:
        named = {handle for culprit in found for handle in culprit.handles}
        others = (it for it in compared.culprits if named.isdisjoint(it.handles))
        update |= {"culprits": (*found, *(() if is_blind else others)), "has_pictures": False}
    return compared.model_copy(update=update)


def each_fault(pieces: Pieces, units: Sequence[int], compared: Compared) -> Iterator[Culprit]:
    while found := smallest_subset(units, lambda handles: pieces.run(handles).has_fault):
        yield _describe(pieces, found, compared)
        units = [unit for unit in units if unit not in found.items]
        if not (units and pieces.run(units).has_fault):
            return


def _describe(pieces: Pieces, found: Subset, compared: Compared) -> Culprit:
    progress = pieces.run(found.items).progress
    assert progress and progress.gap  # noqa: PT018
    problems = (output.problem for output in progress.gap.outputs if output.problem)
    is_alone = len(found.items) == 1
    who = "It is wrong on its own" if is_alone else "They are wrong only together"
    if not found.is_minimal:
        who = "The search ran out of time, and the fault is among these operators"
    finding = f"{who}, cut out of the model: {next(problems, 'the error is more than rounding')}."
    cause: Cause = "backend" if is_alone else "interaction"
    first, last = (pieces.operators[found.items[end]] for end in (0, -1))
    if last.source not in ("", first.source):
        finding += f" The last of them is at {short_source(last.source)}"
    failing = tuple(size.dims for size in compared.sizes if size.verdict == "gap")
    culprit = pieces.culprit(found.items, cause, finding, _ADVICE)
    return culprit.model_copy(update={"sizes": failing})
