"""Decides who is named for a gap: export, the groups that were found, or where the error jumps."""

from collections.abc import Callable, Iterator, Sequence

from opgap.artifacts.records import Pictures
from opgap.artifacts.report.calls import LayerGap
from opgap.artifacts.report.schema import Culprit
from opgap.tasks.engine.blame.culprits import Narrator
from opgap.tasks.engine.blame.effects import (
    Finding,
    changes_of,
    explains,
    largest_jump,
    select_culprits,
)
from opgap.tasks.engine.blame.pictures import draw
from opgap.tasks.engine.comparing.course import Course
from opgap.tasks.engine.comparing.evidence import Change
from opgap.tasks.engine.comparing.groups import Group
from opgap.tasks.engine.comparing.measuring import Measurement
from opgap.tasks.engine.comparing.verdict import Judgement
from opgap.tasks.engine.metrics import Gap, worst
from opgap.tasks.graphs.tensors import as_tensor, read_sequence

_EXPLAINING_SHARE = 0.1


def name_culprits(
    course_of: Callable[[int], Course],
    verdict: Judgement,
    totals: dict[Group, Measurement | str],
    findings: Sequence[Finding],
    hidden: Sequence[Finding],
    layers: Sequence[LayerGap],
    narrator: Narrator,
) -> tuple[list[Culprit], Pictures]:
    selected = select_culprits(findings, verdict.limit_db)
    accused: list[tuple[Culprit, Change]] = []
    if not verdict.failing_samples:
        # Tokens or metrics decide what rounding may cost. A fault is a gap whatever they say.
        selected = [it for it in selected if it.fails_alone and it.suspect.is_fault]
        selected = selected or [*hidden]
    elif accused := [*_export(course_of, verdict, narrator)]:
        selected = [finding for finding in selected if finding.fails_alone]
    elif not (_add_up(layers, verdict) or explains(findings, _observed(verdict))):
        selected = [finding for finding in selected if finding.suspect.is_fault]
        accused += _unexplained(course_of, verdict, totals, narrator) if not selected else ()
    for finding in selected:
        suspect, course = finding.suspect, course_of(finding.suspect.sample)
        call = max(it for it in suspect.calls if it <= finding.first_call)
        is_quantized = suspect.group.quantizers and not suspect.is_fault
        saturation = course.at(call).saturation(suspect.group) if is_quantized else None
        culprit = narrator.culprit(finding, saturation)
        if any(finding is it for it in hidden) and not finding.fails_alone:
            culprit = culprit.model_copy(update={"is_hidden": True})
        # Each tensor that a join rounds leads to that join.
        if all((it.handles, it.finding) != (culprit.handles, culprit.finding) for it, _ in accused):
            accused.append((culprit, changes_of(course.at(call), suspect)[0]))
    return [culprit for culprit, _ in accused], Pictures(
        by_culprit=tuple(draw(change) for _, change in accused)
    )


def _add_up(layers: Sequence[LayerGap], verdict: Judgement) -> bool:
    """A language model's noise is spread over more operators than were tried one by one."""
    harm = sum(layer.harm_kl or 0 for layer in layers)
    return verdict.tokens is not None and harm > _EXPLAINING_SHARE * verdict.tokens.kl


def _observed(verdict: Judgement) -> Gap:
    """Where the gap begins, which is where the errors were tried."""
    samples = verdict.failing_samples
    return worst(verdict.observed((it, verdict.first_failing_calls(it)[0])) for it in samples)


def _export(
    course_of: Callable[[int], Course], verdict: Judgement, narrator: Narrator
) -> Iterator[tuple[Culprit, Change]]:
    module, (sample, call) = verdict.facts.diverging_module, verdict.facts.diverging_call
    worst_sample = verdict.failing_samples[0]
    places = [(worst_sample, verdict.first_failing_calls(worst_sample)[0])]
    places[:0] = [(sample, call)] if call and sample in verdict.failing_samples else []
    for sample, call in places if module is not None else ():
        tensors = course_of(sample).at(call)
        eager = read_sequence(tensors.evidence.reference_tensors[0], "output", sample, call)
        pairs = zip(eager, tensors.outputs, strict=True)
        changes = (Change(right, as_tensor(wrong)) for right, wrong in pairs)
        if failing := [change for change in changes if change.gap().problem(verdict.limit_db)]:
            gap, method = worst(it.gap() for it in failing), verdict.facts.calls_of(sample)[call]
            yield narrator.export_culprit(str(module), method, gap, sample, call), failing[0]
            return


def _unexplained(
    course_of: Callable[[int], Course],
    verdict: Judgement,
    totals: dict[Group, Measurement | str],
    narrator: Narrator,
) -> Iterator[tuple[Culprit, Change]]:
    sample = verdict.failing_samples[0]
    course, call = course_of(sample), verdict.first_failing_calls(sample)[0]
    own = course.at(call).evidence.groups.values() if call in course.tapped else ()
    jump = largest_jump(
        {it: total for it in own if isinstance(total := totals.get(it), Measurement)}
    )
    if jump and (change := course.at(call).accumulated(jump[0])):
        culprit = narrator.unexplained_culprit(*jump, change.gap(), verdict.overall, sample)
        yield culprit.model_copy(update={"first_call": call}), change
