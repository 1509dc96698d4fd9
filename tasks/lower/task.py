"""The lower stage's Prefect task."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from opgap.artifacts.results import Built, Lowered
from opgap.configs.targets import ImportedTarget
from opgap.tasks.context import attempt
from opgap.tasks.stage import Outcome, Work, stage_task

Build = tuple[Built, bool]
"""A program, and whether the store already had it."""


@stage_task("lower")
def lower_task(work: Work) -> Outcome:
    """Builds the shipped program, and those that show its intermediate tensors."""
    target = work.cell.target
    if isinstance(target, ImportedTarget):
        return Outcome(Lowered(shipped=None, tapped=None), is_cached=True)
    # Separate jobs, side by side. A tap that crashes the backend then costs the cell no verdict.
    with ThreadPoolExecutor(2) as beside:

        def start(build: Callable[[Work], Build], is_wanted: bool) -> Future[Build | None]:
            return beside.submit(
                contextvars.copy_context().run, lambda: build(work) if is_wanted else None
            )

        tapping = start(build_tapped, work.wants_taps and "taps" in target.captures)
        recording = start(build_recorded, work.wants_taps and _needs_recording(work))
        shipped = _build(work, "shipped", "lower.job:build_shipped")
    (tapped, tap_failure), (recorded, dump_failure) = (
        attempt(tapping.result),
        attempt(recording.result),
    )
    lowered = Lowered(
        shipped=shipped[0],
        tapped=tapped[0] if tapped else None,
        tap_failure=tap_failure,
        recorded=recorded[0] if recorded else None,
        dump_failure=dump_failure,
    )
    is_cached = all(build[1] for build in (shipped, tapped, recorded) if build)
    return Outcome(lowered, is_cached and not (tap_failure or dump_failure))


def build_tapped(work: Work, only: list[str] | None = None) -> Build:
    """With every tap, or with `only` those at the given nodes."""
    return _build(work, "tapped", "lower.job:build_tapped", only, (work.progress.handles, only))


def build_recorded(work: Work) -> Build:
    return _build(work, "recorded", "dumps.recording:build_recorded", work.cell.target.devtools)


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
    entry = work.entry(kind, partitioned.entry, variant)
    arguments = target, work.progress.export, partitioned, *options
    job = f"opgap.tasks.{function}"
    return work.context.build_once(entry, f"{work.title} ({kind})", job, Built, *arguments)
