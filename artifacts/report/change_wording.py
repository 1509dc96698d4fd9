"""What changed since the baseline, in words."""

from collections.abc import Sequence

from opgap.artifacts.report.schema import Change, Report
from opgap.artifacts.report.wording import culprit_text, listed


def change_lines(change: Change) -> list[str]:
    """A headline, then the operators that moved, then what else is different."""
    pairs = zip(change.kinds, change.details, strict=True)
    parts = [f"{kind.replace('_', ' ')}: {detail}" for kind, detail in pairs]
    if change.renamed:
        parts.append(f"renamed: {listed([' -> '.join(it) for it in change.renamed], ', ')}")
    if change.figures and change.figures not in change.details:
        parts.append(f"{'accuracy ' * bool(change.kinds)}within the margins: {change.figures}")
    headline = "; ".join(parts) or "within the margins"
    baseline = (
        f"run {change.baseline_run}"
        if change.baseline_target == change.target
        else change.baseline_target
    )
    different = ", ".join(change.differences) or "nothing that opgap records"
    return [
        headline,
        *(f"{culprit_text(operator)}: {operator.what}" for operator in change.operators),
        f"Different from {baseline}: {different}",
    ]


def gate_text(report: Report) -> str:
    """What --fail-on has found, and what it could not judge. Empty without it."""
    if not report.fail_on:
        return ""
    failing = [change.name for change in report.failing_changes()]
    compared = {change.name for change in report.changes}
    alone = [it.name for it in report.cells if it.name not in compared or it.verdict == "not_run"]
    outcome = f"fails for {listed(failing, ', ')}" if failing else "holds"
    outcome = outcome if len(alone) < len(report.cells) else "judged nothing"
    unjudged = f" There is nothing to compare for {listed(alone, ', ')}." * bool(alone)
    untimed = [it for it in report.changes if it.why_not_timed and "slower" in report.fail_on]
    for why in dict.fromkeys(it.why_not_timed for it in untimed):
        names = [it.name for it in untimed if it.why_not_timed == why]
        unjudged += f" Latency was not compared for {listed(names, ', ')}: {why}."
    return f"The gate ({', '.join(report.fail_on)}) {outcome}.{unjudged}"


def no_changes_text(changes: Sequence[Change]) -> str:
    if not changes:
        return "There is no earlier run to compare with."
    return f"No change since run {max(change.baseline_run for change in changes)}."
