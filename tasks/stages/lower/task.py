"""The lower stage's task."""

import contextlib
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from opgap.artifacts.records import Binary, Tap
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Built, Instrumented, Lowered
from opgap.tasks.stages.failure import attempt
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.pool import InWorker, start_beside
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.stages import tapping
    from opgap.tasks.stages.lower import job
else:
    tapping = InWorker("opgap.tasks.stages.tapping")
    job = InWorker("opgap.tasks.stages.lower.job")

_Coming = Future[Stored | None] | None
"""The shipped program, while it is being built."""


def build_shipped(work: Work) -> Outcome[Built]:
    handed_over = work.within(worker=work.handover)
    return handed_over.build_once("shipped", _entry(work, "shipped"), Built, job.build_shipped)


def lower(work: Work, ship: Callable[[Work], Outcome[Built]] = build_shipped) -> Outcome:
    """Builds the shipped program, and those that show its intermediate tensors."""
    wants_taps = work.wants_taps and not work.stored.partitioned.no_plan
    is_deferred, handover = wants_taps and work.is_deferring_taps, work.handover or Handover()
    in_turn, coming = handover.takes_taps and handover.is_waiting, Future[Stored | None]()
    # Two jobs, so that a tap which crashes the backend costs the cell no verdict.
    with ThreadPoolExecutor(1) as beside, contextlib.closing(handover):
        apart, shipped = work.within(part=uuid.uuid4().hex), None
        is_beside = wants_taps and not (is_deferred or in_turn)
        others = start_beside(beside, build_instrumented, apart, coming) if is_beside else None
        try:
            shipped = ship(work)
        finally:
            if shipped is None:
                apart.context.end_jobs()
            coming.set_result(shipped.result if shipped else None)
        if in_turn and not shipped.is_cached:
            # That worker holds more than a fresh one would. If it fails, another gets the pass.
            _, why = attempt(lambda: build_first_pass(work, coming))
            if why:
                work.context.logger.info("%s: trying again. %s", work.title("tapped"), why)
        others = start_beside(beside, build_instrumented, work, coming) if in_turn else others
    instrumented = others.result() if others else Outcome(Instrumented(), is_cached=True)
    lowered = Lowered(shipped=shipped.result, is_deferred=is_deferred, **dict(instrumented.result))
    return Outcome(lowered, shipped.is_cached and instrumented.is_cached)


def build_instrumented(work: Work, shipped: _Coming = None) -> Outcome[Instrumented]:
    """The tapped and recorded programs that the cell needs."""
    with ThreadPoolExecutor(1) as beside:
        recording = (
            start_beside(beside, build_recorded, work, shipped) if _needs_recording(work) else None
        )
        has_taps = "taps" in work.cell.target.captures
        passes, tap_failure = attempt(lambda: build_tapped(work, None, shipped) if has_taps else [])
    recorded, dump_failure = attempt(recording.result) if recording else (None, None)
    tapped = [found.result for found in passes or ()]
    instrumented = Instrumented(
        tapped=tapped[0] if tapped else None,
        later_passes=tuple(tapped[1:]),
        tap_failure=tap_failure,
        recorded=recorded.result if recorded else None,
        dump_failure=dump_failure,
    )
    is_cached = all(found.is_cached for found in (*(passes or ()), recorded) if found)
    return Outcome(instrumented, is_cached and not (tap_failure or dump_failure))


def build_tapped(
    work: Work, only: list[str] | None, shipped: _Coming = None
) -> list[Outcome[Built]]:
    """A program for each pass, with every tap, or with `only` those at the given nodes."""
    build = partial(_build_pass, work, only, shipped)
    first = build(0)
    with ThreadPoolExecutor(work.context.workers) as beside:
        later = [start_beside(beside, build, number) for number in range(1, first.result.passes)]
    return [first, *(future.result() for future in later)]


def build_first_pass(work: Work, shipped: _Coming) -> Outcome[Built]:
    """In the worker that has partitioned, if that waits."""
    return _build_pass(work.within(worker=work.handover), None, shipped, 0)


def first_pass_entry(work: Work) -> str:
    return _entry(work, "tapped", _taps_of(work, None, 0))


def _taps_of(work: Work, only: list[str] | None, number: int) -> tuple[list[str] | None, int, int]:
    return only, work.cell.tap_bytes, number


def _build_pass(
    work: Work, only: list[str] | None, shipped: _Coming, number: int
) -> Outcome[Built]:
    variant = _taps_of(work, only, number)
    return _build_variant(work, "tapped", variant, shipped, tapping.build_tapped, *variant)


def build_recorded(work: Work, shipped: _Coming = None) -> Outcome[Built]:
    return _build_variant(work, "recorded", work.cell.target.devtools, shipped, job.build_recorded)


def _build_variant(
    work: Work,
    kind: str,
    variant: object,
    shipped: _Coming,
    build: Callable[..., Binary],
    *arguments: Any,
) -> Outcome[Built]:
    """Its weights are the shipped program's, so it is stored only once that one is."""
    store, entry = work.context.store, _entry(work, kind, variant)
    if known := work.reuse(kind, entry, Built):
        return known
    with store.draft() as draft:
        built = Built(entry=entry, **dict(work.run(kind, build, draft, *arguments)))
        like = shipped.result() if shipped else work.stored.lowered.shipped
        return Outcome(store.commit(draft, built, like))


def list_taps(work: Work) -> list[Tap]:
    return work.run("taps", job.list_taps)


def _entry(work: Work, kind: str, variant: object = None) -> str:
    return work.entry(kind, work.stored.partitioned.entry, variant)


def _needs_recording(work: Work) -> bool:
    captures = work.stored.captures
    # Only a dump shows the nodes inside an operator.
    has_parts = "dump" in captures and work.stored.partitioned.splits_operators
    return work.cell.target.devtools or has_parts or "taps" not in captures
