"""The lower stage's Prefect task."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from opgap.artifacts.results import Built, Instrumented, Lowered
from opgap.configs.targets import ImportedTarget
from opgap.tasks.context import ResultT, attempt
from opgap.tasks.stage import Outcome, Work, stage_task

Build = tuple[Built, bool]
"""A program, and whether the store already had it."""


@stage_task("lower")
def lower_task(work: Work) -> Outcome:
    """Builds the shipped program, and those that show its intermediate tensors."""
    target = work.cell.target
    if isinstance(target, ImportedTarget):
        return Outcome(Lowered(shipped=None), is_cached=True)
    is_deferred = work.wants_taps and work.context.taps == "failing" and not target.devtools
    # Separate jobs, side by side. A tap that crashes the backend then costs the cell no verdict.
    with ThreadPoolExecutor(1) as beside:
        is_wanted = work.wants_taps and not is_deferred
        others = _start(beside, build_instrumented, work) if is_wanted else None
        shipped, is_cached = _build(work, "shipped", "lower.job:build_shipped")
    instrumented, were_cached = others.result() if others else (Instrumented(), True)
    lowered = Lowered(shipped=shipped, is_deferred=is_deferred, **dict(instrumented))
    return Outcome(lowered, is_cached and were_cached)


def build_instrumented(work: Work) -> tuple[Instrumented, bool]:
    """The tapped and recorded programs that the cell needs, and whether the store had all."""
    with ThreadPoolExecutor(1) as beside:
        recording = _start(beside, build_recorded, work) if _needs_recording(work) else None
        has_taps = "taps" in work.cell.target.captures
        passes, tap_failure = attempt(lambda: build_tapped(work) if has_taps else [])
    recorded, dump_failure = attempt(recording.result) if recording else (None, None)
    tapped = [built for built, _ in passes or ()]
    instrumented = Instrumented(
        tapped=tapped[0] if tapped else None,
        later_passes=tuple(tapped[1:]),
        tap_failure=tap_failure,
        recorded=recorded[0] if recorded else None,
        dump_failure=dump_failure,
    )
    is_cached = all(build[1] for build in (*(passes or ()), recorded) if build)
    return instrumented, is_cached and not (tap_failure or dump_failure)


def build_tapped(work: Work, only: list[str] | None = None) -> list[Build]:
    """A program for each pass, with every tap, or with `only` those at the given nodes."""

    def build(number: int) -> Build:
        variant = only, work.cell.tap_bytes, number
        job = "lower.job:build_tapped"
        return _build(work, "tapped", job, variant, (work.progress.handles, *variant))

    first = build(0)
    with ThreadPoolExecutor(work.context.workers) as beside:
        later = [_start(beside, build, number) for number in range(1, first[0].passes)]
    return [first, *(future.result() for future in later)]


def build_recorded(work: Work) -> Build:
    return _build(work, "recorded", "dumps.recording:build_recorded", work.cell.target.devtools)


def program_entry(work: Work, kind: str, partition_entry: str, variant: object = None) -> str:
    return work.entry(kind, partition_entry, variant)


def _start(
    threads: ThreadPoolExecutor, function: Callable[..., ResultT], *arguments: Any
) -> Future[ResultT]:
    """With the task's context, without which Prefect drops the thread's logs."""
    return threads.submit(contextvars.copy_context().run, function, *arguments)


def _needs_recording(work: Work) -> bool:
    target, partitioned = work.cell.target, work.progress.partition
    # Only a dump shows the nodes inside an operator.
    has_parts = "dump" in target.captures and bool(partitioned and partitioned.splits_operators)
    return target.devtools or has_parts or "taps" not in target.captures


def _build(
    work: Work, kind: str, function: str, variant: object = None, options: tuple[object, ...] = ()
) -> Build:
    target, partitioned = work.cell.target, work.progress.partition
    assert partitioned is not None
    entry = program_entry(work, kind, partitioned.entry, variant)
    arguments = target, work.progress.export, partitioned, *options
    job = f"opgap.tasks.{function}"
    return work.context.build_once(entry, f"{work.title} ({kind})", job, Built, *arguments)
