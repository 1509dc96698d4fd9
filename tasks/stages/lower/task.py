"""The lower stage's task."""

import contextlib
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from opgap.artifacts.records import Binary, Tap
from opgap.artifacts.store.results import Built, Instrumented, Lowered
from opgap.tasks.stages.failure import StageFailed, attempt
from opgap.tasks.stages.pool import InWorker, start_beside
from opgap.tasks.stages.work import Found, Outcome, Work
from opgap.tasks.workers.messages import Blame

if TYPE_CHECKING:
    from opgap.tasks.stages.lower import job
else:
    job = InWorker("opgap.tasks.stages.lower.job")

_Coming = Future[Built | None] | None
"""The shipped program, while it is being built."""


def lower(work: Work) -> Outcome:
    """Builds the shipped program, and those that show its intermediate tensors."""
    wants_taps = work.wants_taps and not work.stored.partitioned.no_plan
    is_deferred = wants_taps and work.is_deferring_taps
    # Two jobs, so that a tap which crashes the backend costs the cell no verdict.
    with ThreadPoolExecutor(1) as beside:
        is_wanted, coming, shipped = wants_taps and not is_deferred, Future[Built | None](), None
        apart = replace(work, context=replace(work.context, part=uuid.uuid4().hex))
        in_turn = work.paused and work.paused.is_paused and work.shares_edge
        is_beside = is_wanted and not in_turn
        others = start_beside(beside, build_instrumented, apart, coming) if is_beside else None
        try:
            shipped, is_cached, _ = _build_shipped(work)
        finally:
            if shipped is None:
                apart.context.end_jobs()
            coming.set_result(shipped)
        if in_turn:
            _tap_in_the_same_worker(work, coming)
            others = start_beside(beside, build_instrumented, work, coming)
    instrumented, were_cached = others.result() if others else (Instrumented(), True)
    lowered = Lowered(shipped=shipped, is_deferred=is_deferred, **dict(instrumented))
    return Outcome(lowered, is_cached and were_cached)


def _tap_in_the_same_worker(work: Work, shipped: _Coming) -> None:
    """It holds more than a fresh one would. So if it fails, the first pass is left to another."""
    assert work.paused is not None
    with contextlib.closing(work.paused):
        after = replace(work, context=replace(work.context, waiting=work.paused))
        attempt(lambda: _build_pass(after, None, shipped, 0))


def _build_shipped(work: Work) -> Found[Built]:
    own = work.stored.exported.own
    if not (own and work.stored.ships_as_made):
        return _build_afresh(work)
    if own.failure is None:
        target, has_plan = work.cell.backend, not work.stored.partitioned.no_plan
        if not (target.runs_as_ir and own.delegates and has_plan) or target.device:
            return Found(work.run("shipped", job.adopt_shipped), False, None)
        repeated = _build_afresh(work).result
        return Found(work.run("shipped", job.adopt_with_ir, repeated), False, None)
    if not work.stored.partitioned.no_plan:
        # Failing in a worker, it leaves a log, and a message that pieces can be compared with.
        _build_afresh(work)
    raise StageFailed(own.failure, blame=Blame.SETTING)


def _build_afresh(work: Work) -> Found[Built]:
    entry = _entry(work, "shipped")
    if work.paused and work.paused.is_paused:
        return Found(work.context.resume(work.title("shipped"), work.paused, entry), False, None)
    return work.build_once("shipped", entry, Built, job.build_shipped)


def build_instrumented(work: Work, shipped: _Coming = None) -> tuple[Instrumented, bool]:
    """The tapped and recorded programs that the cell needs, and whether the store had all."""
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
    return instrumented, is_cached and not (tap_failure or dump_failure)


def build_tapped(work: Work, only: list[str] | None, shipped: _Coming = None) -> list[Found[Built]]:
    """A program for each pass, with every tap, or with `only` those at the given nodes."""
    build = partial(_build_pass, work, only, shipped)
    first = build(0)
    with ThreadPoolExecutor(work.context.workers) as beside:
        later = [start_beside(beside, build, number) for number in range(1, first.result.passes)]
    return [first, *(future.result() for future in later)]


def _build_pass(work: Work, only: list[str] | None, shipped: _Coming, number: int) -> Found[Built]:
    variant = only, work.cell.tap_bytes, number
    return _build_variant(work, "tapped", variant, shipped, job.build_tapped, *variant)


def build_recorded(work: Work, shipped: _Coming = None) -> Found[Built]:
    return _build_variant(work, "recorded", work.cell.target.devtools, shipped, job.build_recorded)


def _build_variant(
    work: Work,
    kind: str,
    variant: object,
    shipped: _Coming,
    build: Callable[..., Binary],
    *arguments: Any,
) -> Found[Built]:
    """Its weights are the shipped program's, so it is stored only once that one is."""
    store, entry = work.context.store, _entry(work, kind, variant)
    if known := work.reuse(kind, entry, Built):
        return known
    with store.draft() as draft:
        built = Built(entry=entry, **dict(work.run(kind, build, draft, *arguments)))
        like = shipped.result() if shipped else work.stored.lowered.shipped
        return Found(store.commit(draft, built, like), False, None)


def list_taps(work: Work) -> list[Tap]:
    return work.run("taps", job.list_taps)


def _entry(work: Work, kind: str, variant: object = None) -> str:
    return work.entry(kind, work.stored.partitioned.entry, variant)


def _needs_recording(work: Work) -> bool:
    captures = work.stored.captures
    # Only a dump shows the nodes inside an operator.
    has_parts = "dump" in captures and work.stored.partitioned.splits_operators
    return work.cell.target.devtools or has_parts or "taps" not in captures
