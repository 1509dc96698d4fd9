"""Decides who is named for a gap: export, the groups that were found, or where the error jumps."""

from collections.abc import Iterator, Sequence

from opgap.artifacts.records import Pictures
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
from opgap.tasks.engine.comparing.evidence import Change, Evidence, SampleTensors
from opgap.tasks.engine.comparing.groups import Group
from opgap.tasks.engine.comparing.measuring import Measurement
from opgap.tasks.engine.comparing.verdict import Judgement
from opgap.tasks.engine.metrics import worst
from opgap.tasks.graphs.program import Evaluation
from opgap.tasks.graphs.tensors import as_tensor, read_sequence


def name_culprits(
    evidence: Evidence,
    verdict: Judgement,
    totals: dict[Group, Measurement | str],
    findings: Sequence[Finding],
    narrator: Narrator,
    diverging_module: str | None,
) -> tuple[list[Culprit], Pictures]:
    if not verdict.failing_samples:
        return [], Pictures(by_culprit=())
    worst_sample = SampleTensors(evidence, verdict.failing_samples[0])
    selected = select_culprits(findings, verdict.limit_db)
    accused: list[tuple[Culprit, Change]] = []
    if diverging_module is not None:
        accused += _export(worst_sample, verdict, narrator, diverging_module)
    if accused:
        selected = [finding for finding in selected if finding.fails_alone]
    elif not explains(findings, worst(verdict.by_output)):
        selected = [finding for finding in selected if finding.suspect.is_fault]
        accused += _unexplained(worst_sample, verdict, totals, narrator) if not selected else ()
    for finding in selected:
        change = changes_of(SampleTensors(evidence, finding.suspect.sample), finding.suspect)[0]
        accused.append((narrator.culprit(finding), change))
    return [culprit for culprit, _ in accused], Pictures(
        by_culprit=tuple(draw(change) for _, change in accused)
    )


def _export(
    sample: SampleTensors, verdict: Judgement, narrator: Narrator, module: str
) -> Iterator[tuple[Culprit, Change]]:
    evidence = sample.evidence
    traced = Evaluation(evidence.reference, sample.inputs, sample.reference_value).outputs()
    eager = read_sequence(evidence.reference_tensors, "output", sample.number)
    changes = (Change(right, as_tensor(wrong)) for right, wrong in zip(eager, traced, strict=True))
    if failing := [change for change in changes if change.gap().problem(verdict.limit_db)]:
        gap = worst(change.gap() for change in failing)
        yield narrator.export_culprit(module, gap, sample.number), failing[0]


def _unexplained(
    sample: SampleTensors,
    verdict: Judgement,
    totals: dict[Group, Measurement | str],
    narrator: Narrator,
) -> Iterator[tuple[Culprit, Change]]:
    jump = largest_jump(
        {group: total for group, total in totals.items() if isinstance(total, Measurement)}
    )
    if jump and (change := sample.accumulated(jump[0])):
        yield (
            narrator.unexplained_culprit(
                *jump, change.gap(), worst(verdict.by_output), sample.number
            ),
            change,
        )
