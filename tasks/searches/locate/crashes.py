"""Traces a failure of partitioning, lowering or execution to the operators that cause it."""

import contextlib
import functools
import re
import textwrap
from collections.abc import Iterator, Sequence

from opgap.artifacts.report.schema import Culprit
from opgap.artifacts.store.searches import Searched
from opgap.tasks.searches.deadline import OutOfTime
from opgap.tasks.searches.locate.pieces import Pieces
from opgap.tasks.searches.subsets import (
    Subset,
    halves_if_many,
    one_of_each,
    smallest_subset,
)
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.versions import backend_digest, runtime_versions
from opgap.tasks.stages.work import Work

_SIGNATURE_LENGTH = 100
_PARTICULARS = re.compile(r"0x[0-9a-f]+|\[[^\]]*\]?|\b[pbc]_\w+")
_ERROR_CODE = re.compile(r"(?:error|status):? (0x[0-9a-f]{1,2})\b")
_LONGEST_QUOTE = 200
_ENOUGH_TO_DOUBT = 3


def signature(failure: StageFailed) -> str:
    """What two failures have in common if they are the same: no sizes, addresses or weights."""
    lines = failure.headlines
    gists = (_gist(line)[:_SIGNATURE_LENGTH] for line in lines)
    return " ".join([*gists, *_ERROR_CODE.findall(lines[0])[:1]])


def is_told_in(output: str, failure: StageFailed) -> bool:
    cause = _gist(failure.headlines[-1].removeprefix("Caused by "))[:_SIGNATURE_LENGTH]
    return any(cause in _gist(line) for line in output.splitlines())


def _gist(line: str) -> str:
    return re.sub("[^A-Za-z]+", "", _PARTICULARS.sub("", line))


def locate_crash(work: Work, failure: StageFailed, sample: int | None) -> Searched:
    """A search that ended in time is stored, and the next night with the same failure reuses it."""
    target, store, sources = work.cell.backend, work.context.store, work.stored.sources
    setting = (
        backend_digest(target, work.toolchain),
        runtime_versions(target),
        work.on_runtime.toolchain.digest,
    )
    entry = work.entry("search", sources, setting, work.stage, signature(failure), sample)
    # A runner can be built again without opgap seeing it.
    if not target.device and (known := store.find(entry, Searched)):
        return known
    work.tell("looking for the operators that cause the failure")
    pieces = Pieces(work, sample, "execute" if work.stage == "execute" else "lower")
    culprits: list[Culprit] = []
    is_complete = False
    with contextlib.suppress(OutOfTime):
        for found, cause in _each_fault(pieces, failure):
            culprits.append(_describe(pieces, found, cause))
            if len(culprits) >= _ENOUGH_TO_DOUBT and not _does_any_work(pieces, culprits):
                return Searched(
                    entry=entry,
                    culprits=(),
                    trials=tuple(pieces.trials),
                    is_complete=False,
                    blames_everything=True,
                )
        is_complete = not pieces.deadline.was_missed
    searched = Searched(
        entry=entry, culprits=tuple(culprits), trials=tuple(pieces.trials), is_complete=is_complete
    )
    if not is_complete:
        return searched
    with store.draft() as draft:
        return store.commit(draft, searched)


def _does_any_work(pieces: Pieces, culprits: Sequence[Culprit]) -> bool:
    """A search may have come straight to each culprit, without a piece that works."""
    accused = {handle for culprit in culprits for handle in culprit.handles}
    others = [handle for handle in pieces.units() if handle not in accused]
    if others and not pieces.has_one_that_works:
        pieces.run([others[len(others) // 2]])
    return pieces.has_one_that_works


def _each_fault(pieces: Pieces, first: StageFailed) -> Iterator[tuple[Subset, StageFailed]]:
    """One failure hides the next, so the model is tried again without each that is found."""
    rest, failure, kinds = pieces.units(), first, pieces.kinds
    while True:
        fails, few = functools.partial(fails_alike, pieces, failure), one_of_each(rest, kinds)
        if failure is first and first.suspect in rest and fails([first.suspect]):
            found: Subset | None = Subset([first.suspect], is_minimal=True)
        elif few and fails(few):
            found = smallest_subset(few, fails) or Subset(few, is_minimal=False)
        else:
            found = smallest_subset(rest, fails)
        if found is None:
            return
        yield found, failure
        rest = [handle for handle in rest if handle not in found.items]
        is_repeated = {kinds[it] for it in found.items} <= {kinds[it] for it in rest}
        if is_repeated and (few := one_of_each(rest, kinds)) and fails(few):
            continue
        results = pieces.run_together(halves_if_many(rest)) if rest else []
        later = next((it.failure for it in results if it.failure), None)
        if later is None or not later.is_the_programs:
            return
        failure = later


def fails_alike(pieces: Pieces, original: StageFailed, handles: Sequence[int]) -> bool:
    failure = pieces.run(handles).failure
    return failure is not None and signature(failure) == signature(original)


def _describe(pieces: Pieces, found: Subset, failure: StageFailed) -> Culprit:
    cause = failure.headlines[-1].removeprefix("Caused by ")
    said = textwrap.shorten(cause, _LONGEST_QUOTE).rstrip('.":!')
    who = f"These {len(found.items)} operators fail together, and without any one of them they work"
    who = "It fails on its own" if len(found.items) == 1 else who
    if not found.is_minimal:
        who = "The search ran out of time, and the cause is among these operators"
    advice = "Run 'opgap fix' for a workaround, and 'opgap repro' to report it."
    culprit = pieces.culprit(found.items, "crash", f"{who}: {said}.", advice)
    return pieces.with_layout(culprit, found.items)
