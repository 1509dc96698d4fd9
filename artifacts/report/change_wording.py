"""What changed since the baseline, in words."""

import re

from opgap.artifacts.report.schema import Change, Report
from opgap.artifacts.report.wording import culprit_text, listed

_ACCEPTING = (
    "To accept this run as the baseline, give the next one '--baseline {run}', or save it with"
    " 'opgap show {run} --json > baseline.json' and give that file."
)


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
    return [
        headline,
        *(f"{culprit_text(operator)}: {operator.what}" for operator in change.operators),
        f"Different from {baseline}: {differences_text(change)}",
    ]


def differences_text(change: Change) -> str:
    different = ", ".join(change.differences) or "nothing that opgap records"
    return different + f". The {change.made_by} makes the difference." * bool(change.made_by)


def gate_text(report: Report) -> str:
    """What --fail-on has found, and what it could not judge. Empty without it."""
    if not report.fail_on:
        return ""
    failing = [change.name + _release_text(change) for change in report.failing_changes()]
    outcome = "holds" if report.changes else "has nothing to compare with yet"
    outcome = "fails" if report.unjudged else outcome
    said = [
        f"The gate ({', '.join(report.fail_on)})"
        f" {f'fails for {listed(failing)}' if failing else outcome}."
    ]
    for reason in dict.fromkeys(it.reason for it in report.unjudged):
        names = [it.name for it in report.unjudged if it.reason == reason]
        said.append(f"It could not judge {listed(names)}: {reason}.")
    if any(it.baseline_target != it.target for it in report.changes):
        return " ".join(said)
    known = {it.name for it in report.changes} | report.gate_failures
    if report.changes and (new := [it.name for it in report.cells if it.name not in known]):
        said.append(f"The baseline has no result for {listed(new)}.")
    if report.gate_failures:
        said.append(_ACCEPTING.format(run=report.run))
    return " ".join(said)


def _release_text(change: Change) -> str:
    """As in ' (executorch 1.4.1 -> 1.6.0, at conv2d in module 0 (handle 1), by the lowering)'."""
    parts = [re.sub("[()]", "", it) for it in change.differences if it.startswith("executorch (")]
    if not parts:
        return ""
    parts += (f"at {culprit_text(it)}" for it in change.operators[:1])
    return f" ({', '.join([*parts, *[f'by the {change.made_by}'] * bool(change.made_by)])})"


def no_changes_text(report: Report) -> str:
    if not report.changes:
        return "There is no earlier run to compare with."
    compared = {it.name for it in report.changes}
    new = [it.name for it in report.cells if it.verdict != "not_run" and it.name not in compared]
    since = f"since run {max(it.baseline_run for it in report.changes)}"
    if new:
        return f"There is no earlier result for {listed(new)}. The rest has not changed {since}."
    return f"No change {since}."
