"""The gap stage's task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opgap.artifacts.report.schema import SizeReport
from opgap.artifacts.store.results import Captured, Compared, Ran
from opgap.configs.dims import Size
from opgap.configs.errors import Unavailable
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.stages.gap import job
else:
    job = InWorker("opgap.tasks.stages.gap.job")

_READ = {"export", "handles", "partition", "execute", "cure"}
_TIMES: Any = {"execute": {"shipped": {"rough_ms", "latency_ms", "timing", "times", "timed"}}}


def judge(work: Work) -> Outcome:
    """Compares the device with the float model, ranks the culprits, and gives the verdict."""
    if work.stored.executed.shipped.samples == ():
        raise Unavailable(
            "Without its debug buffer, an ETDump gives times and no verdict. To see them:"
            " opgap show --plan"
        )
    return Outcome(compare_best(work))


def compare_best(work: Work) -> Compared:
    """With the tensors of whichever capture is truest to the shipped program."""
    executed, faithful = work.stored.executed, faithful_capture(work)
    if faithful or "taps" in work.stored.captures:
        return compare(work, faithful or executed.tapped)
    compared = compare(work, executed.dumped)
    note = "The dump changed the outputs. Remove 'capture: dump' to try taps too."
    return compared.warning(note) if executed.dumped else compared


def faithful_capture(work: Work) -> Captured | None:
    """Whichever left the final outputs unchanged: to the bit if one did, and taps if both did."""
    executed, allowed = work.stored.executed, work.stored.captures
    made = [it for it in (executed.tapped, executed.dumped) if it and it.method in allowed]
    faithful = [it for it in made if it.is_faithful or work.stored.exported.is_random]
    return max(faithful, key=lambda capture: capture.is_exact, default=None)


def compare(work: Work, tensors: Captured | None, hiding_handles: Sequence[int] = ()) -> Compared:
    known = work.progress.model_dump(mode="json", include=_READ, exclude=_TIMES)
    capture = tensors and tensors.model_dump_json()
    entry = work.entry(
        "gaps", repr((work.cell, work.stored.criteria)), known, capture, [*hiding_handles]
    )
    # A language model's trials are large products, which threads speed up.
    threads = work.context.cores_per_cell if work.stored.exported.prompts else 1
    return work.run("", job.compare, entry, tensors, hiding_handles, threads)


def judge_size(work: Work, ran: Ran, size: Size) -> SizeReport:
    return work.run("", job.judge_size, ran, size)


def outputs_pass(work: Work, ran: Ran) -> bool:
    return work.run("", job.outputs_pass, ran)
