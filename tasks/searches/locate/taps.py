"""Gets true tensors for a cell whose taps were spared, or changed or broke its program."""

from collections.abc import Sequence

from opgap.artifacts.records import Tap
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.results import Captured, Compared, Lowered
from opgap.tasks.searches.deadline import Deadline
from opgap.tasks.searches.locate.fewer_taps import drop_disturbing_taps
from opgap.tasks.searches.locate.hidden import locate_hidden
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.execute.task import capture, read_dump, run_instrumented
from opgap.tasks.stages.failure import attempt
from opgap.tasks.stages.gap.task import compare, compare_best, faithful_capture
from opgap.tasks.stages.lower.task import (
    build_instrumented,
    build_recorded,
    build_tapped,
    list_taps,
)
from opgap.tasks.stages.work import Work

_MOST_TRIALS = 30


def needs_explaining(work: Work) -> bool:
    compared, floor_db = work.stored.compared, work.worse_below_db
    is_worse = floor_db is not None and compared.rank_db < floor_db
    return compared.verdict == "gap" or compared.is_excused or is_worse


def lacks_tensors(work: Work) -> bool:
    if not (work.progress.gap and work.wants_taps) or work.stored.partitioned.no_plan:
        return False
    if work.stored.executed.is_spared:
        return needs_explaining(work)
    return "taps" in work.stored.captures and not faithful_capture(work)


def find_tensors(work: Work) -> Progress:
    """Builds the tapped program that was spared, or looks for a capture that does no harm."""
    if work.stored.executed.is_spared:
        shipped, others = work.stored.lowered.shipped, build_instrumented(work).result
        work = work.having(lower=Lowered(shipped=shipped, **dict(others)))
        work = work.having(execute=run_instrumented(work, work.stored.executed.shipped))
        work = work.having(gap=compare_best(work))
    return (work.having(gap=_compare_faithfully(work)) if lacks_tensors(work) else work).progress


def _compare_faithfully(work: Work) -> Compared:
    executed, compared = work.stored.executed, work.stored.compared
    if "dump" in work.stored.captures and not (executed.dumped or executed.dump_failure):
        dumped, _ = attempt(lambda: read_dump(work, build_recorded(work).result, executed.shipped))
        if dumped and dumped.is_faithful:
            return compare(work, dumped)
    what = f"Reading intermediate tensors broke the program ({executed.tap_failure})"
    what = "Reading intermediate tensors changed the outputs" if executed.tapped else what
    if executed.tapped and compared.verdict == "pass" and not compared.is_excused:
        return compared.warning(
            f"{what}, so the operator table describes a slightly different program."
        )

    taps = executed.tapped.taps if executed.tapped else list_taps(work)
    faithful, disturbing = _capture_with_fewer_taps(work, taps)
    if faithful is None:
        note = (
            f"{what}, also with fewer of them, so the operator table is not of the shipped program."
        )
        return locate_hidden(work, compared.warning(note), is_blind=True)
    hiding = [tap.debug_handle for tap in disturbing] if executed.tapped else []
    note = (
        f"{what}. The operator table has the {len(faithful.taps)} of {len(taps)} that are harmless."
    )
    compared = compare(work, faithful, hiding).warning(note)
    compared = compared.model_copy(update={"taps_faithful": executed.tapped is None})
    return locate_hidden(work, compared, is_blind=False)


def _capture_with_fewer_taps(work: Work, taps: Sequence[Tap]) -> tuple[Captured | None, list[Tap]]:
    deadline = Deadline(work.context.limits.seconds)
    trials: dict[frozenset[str], Captured | None] = {}

    def capture_only(nodes: list[str]) -> Captured:
        passes = [found.result for found in build_tapped(work, nodes)]
        return capture(work, passes, work.stored.executed.shipped)

    def try_out(subset: list[Tap]) -> Captured | None:
        nodes = frozenset(tap.name for tap in subset)
        if nodes not in trials:
            work.tell(f"trying {len(subset)} of {len(taps)} taps")
            captured, _ = attempt(lambda: capture_only(sorted(nodes)))
            trials[nodes] = captured if captured and captured.is_faithful else None
        return trials[nodes]

    selection = drop_disturbing_taps(
        taps,
        is_harmless=lambda subset: try_out(subset) is not None,
        has_time=lambda: len(trials) < _MOST_TRIALS and deadline.has_time,
    )
    return try_out(selection.harmless), selection.disturbing


TAPS = Task("taps", find_tensors, lacks_tensors)
