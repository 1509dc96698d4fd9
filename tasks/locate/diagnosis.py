"""Finds out what it can about a stage's failure: from its log, its sizes, and a search."""

import re

from opgap.artifacts.searches import Diagnosis
from opgap.artifacts.wording import sizes_text
from opgap.configs.targets import ImportedTarget
from opgap.tasks.context import RUNTIME_SAYS, StageFailed
from opgap.tasks.execute.task import try_each_size
from opgap.tasks.locate.crashes import locate_crash
from opgap.tasks.stage import Work

_SEARCHED_STAGES = ("partition", "lower", "execute")
_MISSING_OPERATOR = re.compile(r"Missing operator: (?:\[\d+\] )?([\w.:]+\w)")
_MISSING_BACKEND = re.compile(r"Backend (\w+) is not registered")


def diagnose(work: Work, failure: StageFailed) -> StageFailed:
    is_imported = isinstance(work.cell.target, ImportedTarget)
    if work.stage not in _SEARCHED_STAGES or not failure.is_the_programs or is_imported:
        return failure
    diagnosis = Diagnosis()
    try:
        if _MISSING_BACKEND.search(failure.message):
            return _explained(failure, diagnosis)
        diagnosis = Diagnosis(sizes=try_each_size(work) if work.stage == "execute" else ())
        if work.context.search_seconds:
            searched = locate_crash(work, failure, _failing_sample(work, diagnosis))
            diagnosis = diagnosis.model_copy(update={"search": searched})
    except StageFailed as breakdown:
        # It must not take the failure's own message with it.
        diagnosis = diagnosis.model_copy(update={"breakdown": breakdown.summary})
    return _explained(failure, diagnosis)


def _failing_sample(work: Work, diagnosis: Diagnosis) -> int | None:
    if work.fixed_size and work.progress.export:
        return work.progress.export.samples_at(work.fixed_size)[0]
    return next((size.samples[0] for size in diagnosis.sizes if size.verdict == "error"), None)


def _explained(failure: StageFailed, diagnosis: Diagnosis) -> StageFailed:
    leads = []
    if missing := dict.fromkeys(_MISSING_OPERATOR.findall(failure.message)):
        leads.append(
            f"The runtime lacks the operator {', '.join(missing)}. Use a runtime that was built"
            " from this ExecuTorch release with that operator, or keep it off the delegate."
        )
    if backend := _MISSING_BACKEND.search(failure.message):
        leads.append(f"The runtime was built without {backend[1]}. Use one that links it.")
    failing = [size.dims for size in diagnosis.sizes if size.verdict == "error"]
    if diagnosis.sizes and all(size.verdict in ("pass", "gap") for size in diagnosis.sizes):
        leads.append("Every size runs alone, but not one after another on one loaded method.")
    elif failing and any(size.verdict in ("pass", "gap") for size in diagnosis.sizes):
        leads.append(f"It fails only at {sizes_text(failing)}.")
    message = RUNTIME_SAYS.join(filter(None, [" ".join(leads), failure.message]))
    return StageFailed(message, failure.log, failure.blame, diagnosis)
