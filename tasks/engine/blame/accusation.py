"""Decides who is named for a gap: export, the groups that were found, or where the error jumps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.records import Pictures
from opgap.artifacts.report.calls import LayerGap
from opgap.artifacts.report.schema import Culprit
from opgap.tasks.engine.blame.culprits import (
    describe_export_gap,
    describe_finding,
    describe_jump,
    describe_unshared_state,
)
from opgap.tasks.engine.blame.effects import (
    Finding,
    deviations_of,
    explains,
    largest_jump,
    select_culprits,
)
from opgap.tasks.engine.blame.layers import weighed_as_layers
from opgap.tasks.engine.blame.pictures import draw
from opgap.tasks.engine.blame.survey import Survey
from opgap.tasks.engine.compare.evidence import Deviation
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.gaps import Gap, worst
from opgap.tasks.graphs.tensors import as_tensor, read_sequence

_EXPLAINING_SHARE = 0.1


def name_culprits(survey: Survey, layers: Sequence[LayerGap]) -> tuple[list[Culprit], Pictures]:
    verdict, findings = survey.verdict, survey.findings
    selected = select_culprits(findings, verdict.limit_db)
    accused: list[tuple[Culprit, Deviation]] = []
    if unshared := [*describe_unshared_state(survey.case)]:
        return unshared, Pictures(by_culprit=(None,) * len(unshared), by_operator=())
    if any(it.suspect.group.is_random for it in selected):
        # Other random numbers would pass for the effect of any rounding before them.
        selected = [it for it in selected if it.suspect.group.is_random or it.suspect.is_fault]
    if not verdict.failing_samples:
        # Tokens or metrics decide what rounding may cost. A fault is a gap whatever they say.
        faults = [it for it in selected if it.fails_alone and it.suspect.is_fault]
        selected = faults or survey.hidden
    elif accused := [*_export(survey)]:
        selected = [finding for finding in selected if finding.fails_alone]
    elif not (_layers_explain(layers, verdict) or explains(findings, _observed(verdict))):
        selected = [finding for finding in selected if finding.suspect.is_fault]
        accused += _unexplained(survey) if not selected else ()
    for finding in weighed_as_layers(survey, selected):
        suspect = finding.suspect
        call = max(it for it in suspect.calls if it <= finding.first_call)
        tensors = survey.tensors_of(suspect.sample).at(call)
        is_quantized = suspect.group.quantizers and not suspect.is_fault
        saturation = tensors.saturation(suspect.group) if is_quantized else None
        culprit = describe_finding(survey.case, _as_in_the_table(survey, finding), saturation)
        # Each tensor that a join rounds leads to that join.
        if all((it.handles, it.finding) != (culprit.handles, culprit.finding) for it, _ in accused):
            accused.append((culprit, deviations_of(tensors, suspect)[0]))
    pictures = tuple(draw(change) for _, change in accused)
    sketches = tuple(filter(None, survey.sketches.values()))
    return [it for it, _ in accused], Pictures(by_culprit=pictures, by_operator=sketches)


def _as_in_the_table(survey: Survey, finding: Finding) -> Finding:
    """It was tried on one sample, and an operator's figures are its worst on any."""
    suspect, total = finding.suspect, survey.measured[finding.suspect.group]
    own = suspect.measurement
    local = total.local if total.is_fault == own.is_fault else own.local
    measurement = replace(own, local=local, quantization=total.quantization)
    return replace(finding, suspect=replace(suspect, measurement=measurement))


def _layers_explain(layers: Sequence[LayerGap], verdict: Judgement) -> bool:
    """A language model's noise is spread over more operators than were tried one by one."""
    harm = sum(layer.harm_kl or 0 for layer in layers)
    return verdict.tokens is not None and harm > _EXPLAINING_SHARE * verdict.tokens.kl


def _observed(verdict: Judgement) -> Gap:
    """Where the gap begins, which is where the errors were tried."""
    samples = verdict.failing_samples
    return worst(verdict.observed((it, verdict.first_failing_calls(it)[0])) for it in samples)


def _export(survey: Survey) -> Iterator[tuple[Culprit, Deviation]]:
    verdict = survey.verdict
    module, (sample, call) = verdict.facts.diverging_module, verdict.facts.diverging_call
    worst_sample = verdict.failing_samples[0]
    places = [(worst_sample, verdict.first_failing_calls(worst_sample)[0])]
    places[:0] = [(sample, call)] if call and sample in verdict.failing_samples else []
    for sample, call in places if module is not None else ():
        tensors = survey.tensors_of(sample).at(call)
        with survey.case.model.read(EAGER_OUTPUTS) as reader:
            eager = read_sequence(reader, "output", sample, call)
        pairs = zip(eager, tensors.outputs, strict=True)
        changes = (Deviation(right, as_tensor(wrong)) for right, wrong in pairs)
        if failing := [change for change in changes if change.gap().problem(verdict.limit_db)]:
            gap = worst(it.gap() for it in failing)
            yield describe_export_gap(survey.case, gap, (sample, call)), failing[0]
            return


def _unexplained(survey: Survey) -> Iterator[tuple[Culprit, Deviation]]:
    sample, measured = survey.verdict.failing_samples[0], survey.measured
    sample_tensors, call = survey.tensors_of(sample), survey.verdict.first_failing_calls(sample)[0]
    own = sample_tensors.at(call).evidence.groups.values() if call in sample_tensors.tapped else ()
    jump = largest_jump({it: measured[it] for it in own if it in measured})
    if jump and (change := sample_tensors.at(call).accumulated(jump[0])):
        gap = measured[jump[0]].accumulated or change.gap()
        yield describe_jump(survey.case, *jump, gap, (sample, call)), change
