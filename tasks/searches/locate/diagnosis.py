"""Finds out what it can about a stage's failure: from its log, its sizes, and a search."""

import re

from opgap.artifacts.report.parts import Verdict
from opgap.artifacts.report.schema import Culprit, SizeReport
from opgap.artifacts.report.wording import sizes_text
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.searches import Diagnosis
from opgap.configs.backend_target import BackendTarget
from opgap.configs.dims import Size
from opgap.configs.lowering_options import needed_options
from opgap.tasks.devices.kernels import stem_of
from opgap.tasks.devices.runner_logs import MISSING_BACKEND
from opgap.tasks.engine.blame.naming import culprit_of
from opgap.tasks.searches.locate.crashes import locate_crash
from opgap.tasks.searches.locate.known import fixing_a_size, writes_with_gradients
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.execute.task import run_shipped
from opgap.tasks.stages.failure import RUNTIME_SAYS, StageFailed
from opgap.tasks.stages.gap.task import judge_size
from opgap.tasks.stages.work import Work

_SEARCHED_STAGES = ("partition", "lower", "execute")
_MISSING_OPERATOR = re.compile(r"Missing operator: (?:\[\d+\] )?([\w.:]+\w)")


def has_crashed(work: Work) -> bool:
    """The backend raised or died, which a smaller program may show too."""
    is_searched = work.stage in _SEARCHED_STAGES and isinstance(work.cell.target, BackendTarget)
    if not is_searched or work.failure is None:
        return False
    return work.failure.is_the_programs or bool(writes_with_gradients(work, work.failure))


def find_cause(work: Work) -> Progress:
    """Looks for the operators and the sizes that a stage fails on."""
    return work.after(diagnose(work)).progress


def diagnose(work: Work) -> StageFailed:
    failure, diagnosis = work.failure, Diagnosis()
    assert failure is not None
    if not has_crashed(work):
        return failure
    is_script = work.cell.model.is_script
    try:
        if MISSING_BACKEND.search(failure.message):
            return _explained(failure, diagnosis, is_script)
        diagnosis = Diagnosis(sizes=_try_each_size(work) if work.stage == "execute" else ())
        known = writes_with_gradients(work, failure) or fixing_a_size(work, diagnosis.sizes)
        diagnosis = diagnosis.model_copy(update={"known": known})
        if not known and work.context.search_seconds and not work.stored.lowering.why_no_replay:
            searched = locate_crash(work, failure, _failing_sample(work, diagnosis))
            diagnosis = diagnosis.model_copy(update={"search": searched})
    except StageFailed as breakdown:
        # It must not take the failure's own message with it.
        diagnosis = diagnosis.model_copy(update={"breakdown": breakdown.summary})
    diagnosis = diagnosis.model_copy(update={"without_kernel": _without_kernel(work, failure)})
    has_delegates = bool(work.progress.partition and work.progress.partition.partitions)
    return _explained(failure, diagnosis, is_script, has_delegates)


def _try_each_size(work: Work) -> tuple[SizeReport, ...]:
    """Each in a worker of its own, since the failure may have been the death of one."""
    exported = work.stored.exported
    if exported.sizing is None or work.stored.partitioned.fixed_size:
        return ()

    def try_out(size: Size) -> SizeReport:
        samples = exported.samples_at(size)
        try:
            ran = run_shipped(work, samples)
        except StageFailed as failure:
            verdict: Verdict = "not_run" if failure.is_environmental else "error"
            return SizeReport(dims=size, verdict=verdict, samples=samples, problem=failure.summary)
        return judge_size(work, ran, size)

    return tuple(map(try_out, exported.sizing.distinct))


def _failing_sample(work: Work, diagnosis: Diagnosis) -> int | None:
    if work.fixed_size:
        return work.stored.exported.samples_at(work.fixed_size)[0]
    return next((size.samples[0] for size in diagnosis.sizes if size.verdict == "error"), None)


def _without_kernel(work: Work, failure: StageFailed) -> tuple[Culprit, ...]:
    """The runtime names the kernel, and the plan has the operators that need it."""
    lacking = {stem_of(name): name for name in _MISSING_OPERATOR.findall(failure.message)}
    placements = work.stored.placements() if lacking and work.progress.partition else {}
    operators = {row.debug_handle: row for row in work.stored.operators()} if placements else {}
    advice = "Run 'opgap fix' to try other operators in its place, or build a runtime that has it."
    found = (
        culprit_of(operators, [handle], "crash", f"The runtime has no kernel {name}.", advice, 0)
        for handle, place in sorted(placements.items())
        for stem, name in lacking.items()
        if stem in map(stem_of, place.cpu_ops)
    )
    return tuple(it.model_copy(update={"is_cut_out": True}) for it in found)


def _explained(
    failure: StageFailed, diagnosis: Diagnosis, is_script: bool = False, has_delegates: bool = False
) -> StageFailed:
    leads = []
    for option in needed_options(failure.message):
        setting = f", which a target sets with '{option.setting}'" * (not is_script)
        leads.append(f"This model needs {option.code}{setting}. 'opgap fix' tries that.")
    is_delegated = has_delegates and not diagnosis.without_kernel
    workaround = "keep it off the delegate" if is_delegated else "write it with other operators"
    if missing := dict.fromkeys(_MISSING_OPERATOR.findall(failure.message)):
        leads.append(
            f"The runtime lacks the operator {', '.join(missing)}. Use a runtime that was built"
            f" from this ExecuTorch release with that operator, or {workaround}."
        )
    if backend := MISSING_BACKEND.search(failure.message):
        leads.append(f"The runtime was built without {backend[1]}. Use one that links it.")
    failing = [size.dims for size in diagnosis.sizes if size.verdict == "error"]
    if diagnosis.sizes and all(size.verdict in ("pass", "gap") for size in diagnosis.sizes):
        leads.append("Every size runs alone, but not one after another on one loaded method.")
    elif failing and any(size.verdict in ("pass", "gap") for size in diagnosis.sizes):
        leads.append(f"It fails only at {sizes_text(failing)}.")
    message = RUNTIME_SAYS.join(filter(None, [" ".join(leads), failure.message]))
    return StageFailed(message, failure.log, failure.blame, diagnosis)


CRASH = Task("crash", find_cause, has_crashed)
