"""Decides who is named for a gap: export, the groups that were found, or where the error jumps."""

from collections.abc import Callable, Iterator, Sequence

from opgap.artifacts.records import Pictures
from opgap.artifacts.report.calls import LayerGap
from opgap.artifacts.report.schema import Culprit
from opgap.tasks.engine.blame.culprits import CulpritDescriber
from opgap.tasks.engine.blame.effects import (
    Finding,
    deviations_of,
    explains,
    largest_jump,
    select_culprits,
)
from opgap.tasks.engine.blame.pictures import draw
from opgap.tasks.engine.compare.evidence import Deviation
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.measuring import Measurement
from opgap.tasks.engine.compare.sample_tensors import SampleTensors
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.gaps import Gap, worst
from opgap.tasks.graphs.tensors import as_tensor, read_sequence

_EXPLAINING_SHARE = 0.1


def name_culprits(
    tensors_of: Callable[[int], SampleTensors],
    verdict: Judgement,
    totals: dict[Group, Measurement | str],
    findings: Sequence[Finding],
    hidden: Sequence[Finding],
    layers: Sequence[LayerGap],
    describer: CulpritDescriber,
) -> tuple[list[Culprit], Pictures]:
    selected = select_culprits(findings, verdict.limit_db)
    accused: list[tuple[Culprit, Deviation]] = []
    if not verdict.failing_samples:
        # Tokens or metrics decide what rounding may cost. A fault is a gap whatever they say.
        selected = [it for it in selected if it.fails_alone and it.suspect.is_fault]
        selected = selected or [*hidden]
    elif accused := [*_export(tensors_of, verdict, describer)]:
        selected = [finding for finding in selected if finding.fails_alone]
    elif not (_add_up(layers, verdict) or explains(findings, _observed(verdict))):
        selected = [finding for finding in selected if finding.suspect.is_fault]
        accused += _unexplained(tensors_of, verdict, totals, describer) if not selected else ()
    for finding in selected:
        suspect, sample_tensors = finding.suspect, tensors_of(finding.suspect.sample)
        call = max(it for it in suspect.calls if it <= finding.first_call)
        is_quantized = suspect.group.quantizers and not suspect.is_fault
        saturation = sample_tensors.at(call).saturation(suspect.group) if is_quantized else None
        culprit = describer.culprit(finding, saturation)
        if any(finding is it for it in hidden) and not finding.fails_alone:
            culprit = culprit.model_copy(update={"is_hidden": True})
        # Each tensor that a join rounds leads to that join.
        if all((it.handles, it.finding) != (culprit.handles, culprit.finding) for it, _ in accused):
            accused.append((culprit, deviations_of(sample_tensors.at(call), suspect)[0]))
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
    tensors_of: Callable[[int], SampleTensors], verdict: Judgement, describer: CulpritDescriber
) -> Iterator[tuple[Culprit, Deviation]]:
    module, (sample, call) = verdict.facts.diverging_module, verdict.facts.diverging_call
    worst_sample = verdict.failing_samples[0]
    places = [(worst_sample, verdict.first_failing_calls(worst_sample)[0])]
    places[:0] = [(sample, call)] if call and sample in verdict.failing_samples else []
    for sample, call in places if module is not None else ():
        tensors = tensors_of(sample).at(call)
        eager = read_sequence(tensors.evidence.reference_tensors[0], "output", sample, call)
        pairs = zip(eager, tensors.outputs, strict=True)
        changes = (Deviation(right, as_tensor(wrong)) for right, wrong in pairs)
        if failing := [change for change in changes if change.gap().problem(verdict.limit_db)]:
            gap, method = worst(it.gap() for it in failing), verdict.facts.calls_of(sample)[call]
            yield describer.export_culprit(str(module), method, gap, sample, call), failing[0]
            return


def _unexplained(
    tensors_of: Callable[[int], SampleTensors],
    verdict: Judgement,
    totals: dict[Group, Measurement | str],
    describer: CulpritDescriber,
) -> Iterator[tuple[Culprit, Deviation]]:
    sample = verdict.failing_samples[0]
    sample_tensors, call = tensors_of(sample), verdict.first_failing_calls(sample)[0]
    own = sample_tensors.at(call).evidence.groups.values() if call in sample_tensors.tapped else ()
    jump = largest_jump(
        {it: total for it in own if isinstance(total := totals.get(it), Measurement)}
    )
    if jump and (change := sample_tensors.at(call).accumulated(jump[0])):
        culprit = describer.unexplained_culprit(*jump, change.gap(), verdict.overall, sample)
        yield culprit.model_copy(update={"first_call": call}), change
