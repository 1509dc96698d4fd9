"""The lower stage's Prefect task."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

from opgap.artifacts.results import Built, Lowered
from opgap.tasks.context import StageFailed
from opgap.tasks.stage import Outcome, Work, stage_task


@stage_task("lower")
def lower_task(work: Work) -> Outcome:
    """Builds the shipped program, and the tapped one that also returns intermediate tensors."""
    # Two jobs, side by side. A tap that crashes the backend then costs the cell no verdict.
    with ThreadPoolExecutor(1) as beside:
        tapping = beside.submit(contextvars.copy_context().run, build_tapped, work)
        shipped, shipped_is_cached = _build(work, "shipped", "build_shipped")
    try:
        tapped, tapped_is_cached = tapping.result()
    except StageFailed as failure:
        if failure.is_environmental:
            raise
        return Outcome(Lowered(shipped=shipped, tapped=None, tap_failure=failure.summary))
    return Outcome(Lowered(shipped=shipped, tapped=tapped), shipped_is_cached and tapped_is_cached)


def build_tapped(work: Work, only: list[str] | None = None) -> tuple[Built, bool]:
    """With every tap, or with `only` those at the given nodes."""
    return _build(work, "tapped", "build_tapped", only)


def _build(work: Work, kind: str, function: str, *options: object) -> tuple[Built, bool]:
    partitioned = work.progress.partition
    assert partitioned is not None
    entry = work.entry(kind, partitioned.entry, *options)
    arguments = work.cell.target, work.progress.export, partitioned, *options
    job = f"opgap.tasks.lower.job:{function}"
    return work.context.build_once(entry, f"{work.title} ({kind})", job, Built, *arguments)
