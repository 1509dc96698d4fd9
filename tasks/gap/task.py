"""The gap stage's Prefect task."""

import time
from collections.abc import Sequence

from opgap.artifacts.results import Captured, Compared, Executed, Tap
from opgap.tasks.context import attempt
from opgap.tasks.execute.task import capture, read_dump
from opgap.tasks.gap.fewer_taps import drop_disturbing_taps
from opgap.tasks.gap.fixed_sizes import add_other_sizes
from opgap.tasks.locate.hidden import locate_hidden
from opgap.tasks.lower.task import build_recorded, build_tapped
from opgap.tasks.stage import Outcome, Work, stage_task

_MOST_TRIALS = 30


@stage_task("gap")
def gap_task(work: Work) -> Outcome:
    """Compares the device with the float model, ranks the culprits, and gives the verdict."""
    executed, partitioned = work.progress.execute, work.progress.partition
    assert executed and partitioned  # noqa: PT018
    has_tensors = work.wants_taps and not executed.is_spared
    compared = _compare_best(work, executed) if has_tensors else _compare(work, None)
    is_first_of_several = partitioned.fixed_size and not work.fixed_size
    return Outcome(add_other_sizes(work, compared) if is_first_of_several else compared)


def _compare_best(work: Work, executed: Executed) -> Compared:
    """With the tensors of whichever capture is truest to the shipped program."""
    if faithful := _faithful_capture(work, executed):
        return _compare(work, faithful)
    if "taps" not in work.cell.target.captures:
        compared = _compare(work, executed.dumped)
        note = "The dump changed the outputs. Remove 'capture: dump' to try taps too."
        return _with_warning(compared, note) if executed.dumped else compared
    compared = _compare(work, executed.tapped)
    what = (
        "Taps changed the outputs"
        if executed.tapped
        else f"Taps broke the program ({executed.tap_failure})"
    )
    if executed.tapped and compared.verdict == "pass":
        note = f"{what}, so the operator table describes a slightly different program."
        return _with_warning(compared, note)
    taps = executed.tapped.taps if executed.tapped else _list_taps(work)
    faithful, disturbing = _capture_with_fewer_taps(work, executed, taps)
    if faithful is None:
        note = f"{what}, also with fewer taps, so the operator table shows another program."
        return locate_hidden(work, _with_warning(compared, note), is_blind=True)
    hiding = [tap.debug_handle for tap in disturbing] if executed.tapped else []
    note = (
        f"{what}. The operator table uses the {len(faithful.taps)} of {len(taps)} that do no harm."
    )
    compared = _with_warning(_compare(work, faithful, hiding), note)
    compared = compared.model_copy(update={"taps_faithful": executed.tapped is None})
    return locate_hidden(work, compared, is_blind=False)


def _faithful_capture(work: Work, executed: Executed) -> Captured | None:
    """Whichever left the final outputs unchanged: to the bit if one did, and taps if both did."""
    allowed = work.cell.target.captures
    made = [it for it in (executed.tapped, executed.dumped) if it and it.method in allowed]
    is_random = bool(work.progress.export and work.progress.export.is_random)
    faithful = [capture for capture in made if capture.is_faithful or is_random]
    if not faithful and "dump" in allowed and not (executed.dumped or executed.dump_failure):
        dumped, _ = attempt(lambda: read_dump(work, build_recorded(work)[0], executed.shipped))
        faithful = [dumped] if dumped and dumped.is_faithful else []
    return max(faithful, key=lambda capture: capture.is_exact, default=None)


def _with_warning(compared: Compared, warning: str) -> Compared:
    return compared.model_copy(update={"warnings": (warning, *compared.warnings)})


def _compare(work: Work, tensors: Captured | None, hiding_handles: Sequence[int] = ()) -> Compared:
    arguments = work.cell, work.progress, tensors, hiding_handles
    return work.context.run_job(work.title, "opgap.tasks.gap.job:compare", Compared, *arguments)


def _list_taps(work: Work) -> tuple[Tap, ...]:
    arguments = (
        work.cell.target,
        work.progress.export,
        work.progress.partition,
        work.progress.handles,
    )
    return tuple(
        work.context.run_job(work.title, "opgap.tasks.lower.job:list_taps", list, *arguments)
    )


def _capture_only(work: Work, nodes: list[str], executed: Executed) -> Captured:
    return capture(work, [built for built, _ in build_tapped(work, nodes)], executed.shipped)


def _capture_with_fewer_taps(
    work: Work, executed: Executed, taps: Sequence[Tap]
) -> tuple[Captured | None, list[Tap]]:
    deadline = time.monotonic() + work.context.limits.seconds
    trials: dict[frozenset[str], Captured | None] = {}

    def try_out(subset: list[Tap]) -> Captured | None:
        nodes = frozenset(tap.node_id for tap in subset)
        if nodes not in trials:
            work.tell(f"trying {len(subset)} of {len(taps)} taps")
            captured, _ = attempt(lambda: _capture_only(work, sorted(nodes), executed))
            trials[nodes] = captured if captured and captured.is_faithful else None
        return trials[nodes]

    selection = drop_disturbing_taps(
        taps,
        is_harmless=lambda subset: try_out(subset) is not None,
        has_time=lambda: len(trials) < _MOST_TRIALS and time.monotonic() < deadline,
    )
    return try_out(selection.harmless), selection.disturbing
