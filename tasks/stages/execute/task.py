"""The execute stage's task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opgap.artifacts.report.cores import OnArm
from opgap.artifacts.store.results import Built, Captured, Executed, Ran
from opgap.configs.cores import COMMON_CORE
from opgap.configs.errors import Unavailable
from opgap.configs.precisions import BF16, FP16
from opgap.tasks.stages.execute.device_lock import holding_device
from opgap.tasks.stages.failure import StageFailed, attempt
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Outcome, Work
from opgap.tasks.workers.messages import Blame

if TYPE_CHECKING:
    from opgap.tasks.stages.execute import job, on_arm_job
else:
    on_arm_job = InWorker("opgap.tasks.stages.execute.on_arm_job")
    job = InWorker("opgap.tasks.stages.execute.job")


def execute(work: Work) -> Outcome:
    """Runs the shipped program for the verdict, then the others for their tensors."""
    stored = work.stored
    samples = stored.exported.samples_at(stored.partitioned.fixed_size)
    chosen = [sample for sample in samples if work.samples is None or sample in work.samples]
    return Outcome(run_instrumented(work, run_shipped(work, chosen or samples)))


def run_shipped(work: Work, samples: Sequence[int]) -> Ran:
    """x86 computes 16-bit floats in float32, and a phone does not. So its pass is not enough."""
    ran, target = _run(work, samples), work.cell.target
    dtypes = {target.numerics.dtype, target.casts_to, work.stored.exported.reference_precision}
    is_in_doubt = target.varies_by_core and dtypes & {FP16.dtype, BF16.dtype}
    foreseen = ran.is_x86 and is_in_doubt and work.run("estimate", on_arm_job.foresee, ran)
    return _settled(work, ran, *foreseen) if foreseen else ran


def _settled(work: Work, on_x86: Ran, found: OnArm, samples: Sequence[int]) -> Ran:
    """A program that fails on the emulator has its verdict and its tensors from there."""

    def unsettled(why: str) -> Ran:
        return on_x86.model_copy(
            update={"on_arm": found.model_copy(update={"why_not_emulated": why})}
        )

    if not samples:
        return unsettled("On the emulator, even one sample of this model would take minutes.")
    try:
        ran = _run(work.on_core(COMMON_CORE), samples)
        emulated, is_open = work.run("emulated", on_arm_job.judge_core, on_x86, ran, found)
    except StageFailed as failure:
        if failure.blame not in (Blame.SET_UP, Blame.LIMIT):
            raise
        return unsettled(failure.summary)
    if is_open:
        found = emulated.model_copy(update={"by": "estimate"})
        return _settled(work, on_x86, found, on_x86.samples_of(work.stored.exported))
    return (on_x86 if emulated.passes else ran).model_copy(update={"on_arm": emulated})


def _run(work: Work, samples: Sequence[int]) -> Ran:
    exported, ours, theirs = work.stored.exported, work.toolchain, work.on_runtime.toolchain
    has_code = exported.drives or any(it.function for it in work.cell.model.metrics.values())
    if has_code and ours.minor != theirs.minor:
        raise Unavailable(
            f"Its loop or its own metric was stored by Python {ours.minor}, and the runtime's"
            f" environment has {theirs.minor}. Give both environments the same Python."
        )
    with holding_device(work.cell.backend.device, work.context) as folder:
        return work.on_runtime.run("shipped", job.run_shipped, folder, samples)


def run_instrumented(work: Work, shipped: Ran) -> Executed:
    programs = work.stored.lowered
    passes = [programs.tapped, *programs.later_passes] if programs.tapped else []
    recorded = programs.recorded
    tapped, tap_failure = attempt(lambda: capture(work, passes, shipped) if passes else None)
    dumped, dump_failure = attempt(lambda: read_dump(work, recorded, shipped) if recorded else None)
    return Executed(
        shipped=shipped,
        tapped=tapped,
        tap_failure=tap_failure or programs.tap_failure,
        dumped=dumped,
        dump_failure=dump_failure or programs.dump_failure,
        is_spared=programs.is_deferred,
    )


def capture(work: Work, passes: Sequence[Built], shipped: Ran) -> Captured:
    job_bytes = work.context.job_bytes + max(built.tap_bytes for built in passes)
    work = work.within(job_bytes=job_bytes).on_core(shipped.cpu)
    with holding_device(work.cell.backend.device, work.context) as folder:
        return work.on_runtime.run("tapped", job.run_tapped, folder, passes, shipped)


def read_dump(work: Work, recorded: Built, shipped: Ran) -> Captured:
    return work.run("dumped", job.run_recorded, recorded, shipped)
