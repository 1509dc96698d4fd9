"""The execute stage's Prefect task."""

from collections.abc import Sequence
from dataclasses import replace

from opgap.artifacts.report import SizeReport, Verdict
from opgap.artifacts.results import Built, Captured, Executed, Ran
from opgap.configs.dims import Size
from opgap.tasks.context import ResultT, StageFailed, attempt
from opgap.tasks.devices.turns import taking_turn
from opgap.tasks.execute.venue import Venue
from opgap.tasks.lower.task import build_instrumented
from opgap.tasks.stage import Outcome, Work, stage_task


@stage_task("execute")
def execute_task(work: Work) -> Outcome:
    """Runs the shipped program for the verdict, then the others for their tensors."""
    exported, partitioned, lowered = (
        work.progress.export,
        work.progress.partition,
        work.progress.lower,
    )
    assert exported and partitioned and lowered  # noqa: PT018
    if lowered.shipped is None:
        job, arguments = (
            "opgap.tasks.dumps.importing:read_imported",
            (work.cell.target, work.progress),
        )
        return Outcome(work.context.run_job(work.title, job, Executed, *arguments))
    samples = exported.samples_at(partitioned.fixed_size)
    chosen = [sample for sample in samples if work.samples is None or sample in work.samples]
    shipped = _run_shipped(work, lowered.shipped, chosen or samples)
    late = None
    if lowered.is_deferred:
        if not _needs_explaining(work, shipped):
            return Outcome(Executed(shipped=shipped, tapped=None, is_spared=True))
        late, _ = build_instrumented(work)
    programs = late or lowered
    passes = [programs.tapped, *programs.later_passes] if programs.tapped else []
    recorded = programs.recorded
    tapped, tap_failure = attempt(lambda: capture(work, passes, shipped) if passes else None)
    dumped, dump_failure = attempt(lambda: read_dump(work, recorded, shipped) if recorded else None)
    executed = Executed(
        shipped=shipped,
        tapped=tapped,
        tap_failure=tap_failure or programs.tap_failure,
        dumped=dumped,
        dump_failure=dump_failure or programs.dump_failure,
        built_late=late,
    )
    return Outcome(executed)


def _needs_explaining(work: Work, shipped: Ran) -> bool:
    exported = work.progress.export
    assert exported is not None
    arguments = exported, shipped, work.cell.limit_db(exported.is_quantized), work.worse_below_db
    job = "opgap.tasks.gap.verdict:fails_or_got_worse"
    return work.context.run_job(f"{work.title} (verdict)", job, bool, *arguments)


def capture(work: Work, passes: Sequence[Built], shipped: Ran) -> Captured:
    job_bytes = work.context.job_bytes + max(built.tap_bytes for built in passes)
    work = replace(work, context=replace(work.context, job_bytes=job_bytes))
    return _on_device(work, "tapped", Captured, passes, shipped)


def read_dump(work: Work, recorded: Built, shipped: Ran) -> Captured:
    arguments = work.cell.target, work.progress, recorded, shipped
    job = "opgap.tasks.dumps.job:run_recorded"
    return work.context.run_job(f"{work.title} (dumped)", job, Captured, *arguments)


def _run_shipped(work: Work, built: Built, samples: Sequence[int]) -> Ran:
    return _on_device(work, "shipped", Ran, built, samples)


def _on_device(work: Work, kind: str, returns: type[ResultT], *arguments: object) -> ResultT:
    target, exported, handled = work.cell.target, work.progress.export, work.progress.handles
    assert exported and handled  # noqa: PT018
    job, title = f"opgap.tasks.execute.job:run_{kind}", f"{work.title} ({kind})"
    with taking_turn(target.device, work.context) as folder:
        venue = Venue(target, exported, handled, folder)
        return work.context.run_job(title, job, returns, venue, *arguments)


def try_each_size(work: Work) -> tuple[SizeReport, ...]:
    """Each in a worker of its own, since the failure may have been the death of one."""
    exported, partitioned = work.progress.export, work.progress.partition
    built = work.progress.lower and work.progress.lower.shipped
    assert exported and partitioned and built  # noqa: PT018
    if exported.sizing is None or partitioned.fixed_size:
        return ()

    def try_out(size: Size) -> SizeReport:
        samples = exported.samples_at(size)
        try:
            ran = _run_shipped(work, built, samples)
        except StageFailed as failure:
            verdict: Verdict = "not_run" if failure.is_environmental else "error"
            return SizeReport(dims=size, verdict=verdict, samples=samples, problem=failure.summary)
        job, limit_db = (
            "opgap.tasks.gap.verdict:judge_size",
            work.cell.limit_db(exported.is_quantized),
        )
        return work.context.run_job(work.title, job, SizeReport, exported, ran, limit_db)

    return tuple(map(try_out, exported.sizing.distinct))
