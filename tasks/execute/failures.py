"""Adds to a runtime's failure what its log and its sizes give away."""

import re

from opgap.artifacts.results import Diagnosis
from opgap.artifacts.wording import sizes_text
from opgap.tasks.context import StageFailed

_MISSING_OPERATOR = re.compile(r"Missing operator: (?:\[\d+\] )?([\w.:]+\w)")
_MISSING_BACKEND = re.compile(r"Backend (\w+) is not registered")


def explained(failure: StageFailed, diagnosis: Diagnosis) -> StageFailed:
    leads = []
    if missing := dict.fromkeys(_MISSING_OPERATOR.findall(failure.message)):
        leads.append(
            f"The runtime lacks the operator {', '.join(missing)}. Use a runtime that was built"
            " from this ExecuTorch release with that operator, or keep it off the delegate."
        )
    if backend := _MISSING_BACKEND.search(failure.message):
        leads.append(f"The runtime was built without {backend[1]}. Use one that links it.")
    failing = [size.dims for size in diagnosis.sizes if size.verdict == "error"]
    if diagnosis.sizes and not failing:
        leads.append("Every size runs alone, but not one after another on one loaded method.")
    elif len(failing) < len(diagnosis.sizes):
        leads.append(f"It fails only at {sizes_text(failing)}.")
    return StageFailed("\n".join([*leads, failure.message]), failure.log, failure.blame, diagnosis)
