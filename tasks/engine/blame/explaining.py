"""From a cell's tensors to its verdict, its gap table and its culprits."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from opgap.artifacts.files import GAPS, INPUTS, PICTURES, REFERENCE
from opgap.artifacts.records import Comparison, Pictures, Replay, Sizing, TensorCapture
from opgap.artifacts.report.schema import Culprit, OperatorCounts, OutputGap
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.placement import Placement
from opgap.artifacts.tables.rows import GapRow, HandleRow
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.dims import Size
from opgap.configs.targets import Target
from opgap.tasks.engine.blame.accusation import name_culprits
from opgap.tasks.engine.blame.culprits import Narrator
from opgap.tasks.engine.blame.effects import Finding, investigate, worth_another_look
from opgap.tasks.engine.blame.table import build_table, fold
from opgap.tasks.engine.comparing.evidence import Evidence, SampleTensors
from opgap.tasks.engine.comparing.groups import Group, find_groups, lost_operators
from opgap.tasks.engine.comparing.measuring import Measurement, measure_groups
from opgap.tasks.engine.comparing.verdict import Judgement, judge
from opgap.tasks.engine.metrics import worst
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import ModelData

_MOST_SAMPLES_INVESTIGATED = 3


@dataclass(frozen=True)
class _Explanation:
    totals: dict[Group, Measurement | str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    faulty_samples: dict[int, set[int]] = field(default_factory=dict)
    culprits: Sequence[Culprit] = ()
    pictures: Pictures = field(default_factory=lambda: Pictures(by_culprit=()))
    doubts: Sequence[str] = ()


@dataclass(frozen=True)
class Case:
    """All that the earlier stages found out about a cell."""

    name: str
    target: Target
    limit_db: float
    model: ModelData
    operators: Sequence[HandleRow]
    placements: dict[int, Placement]
    programs: Callable[[], tuple[Program, Program]]
    """Loads the float program and the target's."""
    replay: Replay
    outputs: Path
    capture: TensorCapture | None
    tensors: Path
    """The captured tensors, or else the outputs again."""
    why_no_capture: str = ""
    hiding_handles: Sequence[int] = ()
    fixed_size: Size | None = None
    is_rewritten: bool = False


def compare(case: Case, folder: Path) -> Comparison:
    """Writes the gap table and the culprits' pictures into the folder."""
    facts, capture = case.model.facts, case.capture
    verdict = judge(case.model, case.replay, case.outputs, case.limit_db)
    # A pass without tensors has nothing to explain, and is spared loading the programs.
    found = _explain(case, verdict) if capture or verdict.failing_samples else _Explanation()

    culprits, sizes, warnings = found.culprits, [], [*found.doubts]
    if capture and capture.passes > 1 and capture.is_faithful and not capture.is_exact:
        warnings.append(
            f"The taps took {capture.passes} passes, which round differently. That adds to the"
            " local gap where one pass ends. For fewer passes, raise 'tap_memory_mb'."
        )
    if sizing := facts.sizing:
        tried = [case.fixed_size] if case.fixed_size else sizing.distinct
        sizes = [verdict.at_size(sizing, size, case.replay.left_out) for size in tried]
        warnings += filter(None, [verdict.stale_state(sizing)])
        culprits = [_with_sizes(it, sizing, verdict, found.faulty_samples) for it in culprits]

    reason = None if capture else case.why_no_capture
    table = build_table(case.operators, case.placements, found.totals, found.findings, reason)
    write_rows(folder / GAPS, GapRow, table)
    (folder / PICTURES).write_text(found.pictures.model_dump_json())
    return Comparison(
        verdict="gap" if verdict.failing_samples else "pass",
        sqnr_db=worst(verdict.by_output).sqnr_db,
        outputs=tuple(
            OutputGap(
                name=name,
                sqnr_db=gap.sqnr_db,
                max_abs_error=gap.max_abs_error,
                problem=gap.problem(case.limit_db),
            )
            for name, gap in zip(facts.output_names, verdict.by_output, strict=True)
        ),
        operators=_count(table),
        culprits=tuple(culprits),
        # An import has no other run of the program to compare its outputs with.
        taps_faithful=capture.is_faithful if capture and case.outputs != case.tensors else None,
        captured_by=capture.method if capture else None,
        warnings=tuple(warnings),
        sizes=tuple(sizes),
        by_sample={sample: worst(gaps).sqnr_db for sample, gaps in verdict.gaps.items()},
        failing_samples=tuple(verdict.failing_samples),
    )


def _explain(case: Case, verdict: Judgement) -> _Explanation:
    (reference, program), target, facts = case.programs(), case.target, case.model.facts
    narrowed = {
        handle: getattr(torch, target.computes_in)
        for handle, place in case.placements.items()
        if target.computes_in and place.partition is not None
    }
    groups = find_groups(program, reference, case.capture.taps if case.capture else (), narrowed)
    narrator = Narrator(
        case.name,
        target,
        program,
        {row.debug_handle: row for row in case.operators},
        case.placements,
        case.hiding_handles,
        lost_operators(program, reference),
        case.is_rewritten,
    )
    with (
        case.model.read(INPUTS) as inputs,
        case.model.read(REFERENCE) as reference_tensors,
        TensorReader(case.tensors) as device_tensors,
    ):
        evidence = Evidence(
            reference=reference,
            target=program,
            groups={group.node: group for group in groups},
            arguments=facts.arguments,
            precision=target.numerics,
            casts_to=target.casts_to,
            inputs=inputs,
            reference_tensors=reference_tensors,
            device_tensors=device_tensors,
        )
        totals, findings, faulty_samples = _measure(evidence, verdict)
        named = name_culprits(evidence, verdict, totals, findings, narrator, facts.diverging_module)
    doubts = [] if verdict.failing_samples else [*narrator.doubts(totals)]
    return _Explanation(totals, findings, faulty_samples, *named, doubts)


def _measure(
    evidence: Evidence, verdict: Judgement
) -> tuple[dict[Group, Measurement | str], list[Finding], dict[int, set[int]]]:
    """Every group on every sample. Effects on the worst samples, and where a new fault shows.

    The last result has, by handle, the samples on which an operator is wrong beyond rounding.
    """
    faulty_samples: dict[int, set[int]] = defaultdict(set)
    totals: dict[Group, Measurement | str] = {}
    findings: list[Finding] = []
    known_faults: set[Group] = set()
    tried_db: dict[Group, float] = {}
    failing = verdict.failing_samples
    passing = sorted(set(verdict.gaps) - set(failing))
    for turn, number in enumerate(failing + passing):
        sample = SampleTensors(evidence, number)
        measured = {}
        for group, result in measure_groups(sample).items():
            totals[group] = fold(totals.get(group), result)
            if isinstance(result, Measurement):
                measured[group] = result
                for handle in group.handles if result.is_fault else ():
                    faulty_samples[handle].add(number)
        if turn >= _MOST_SAMPLES_INVESTIGATED:
            measured = {
                group: result
                for group, result in measured.items()
                if result.is_fault and group not in known_faults
            }
        measured = worth_another_look(measured, findings, tried_db)
        if turn < len(failing) and measured:
            tried_db.update((group, result.own_db) for group, result in measured.items())
            findings += investigate(sample, measured, verdict.limit_db)
            known_faults.update(group for group, result in measured.items() if result.is_fault)
    return totals, findings, faulty_samples


def _with_sizes(
    culprit: Culprit, sizing: Sizing, verdict: Judgement, faulty_samples: dict[int, set[int]]
) -> Culprit:
    failing = set(verdict.failing_samples)
    # Rounding has no samples of its own, so it takes all those that fail.
    own = failing & faulty_samples[culprit.handles[-1]] or failing
    sizes = [sizing.of_sample[sample] for sample in own]
    return culprit.model_copy(update={"sizes": tuple(it for it in sizing.distinct if it in sizes)})


def _count(table: Sequence[GapRow]) -> OperatorCounts:
    compute = [row for row in table if row.is_compute]
    return OperatorCounts(
        total=len({row.debug_handle for row in compute}),
        measured=len({row.debug_handle for row in compute if row.status != "unmeasured"}),
        delegated=len({row.debug_handle for row in compute if row.delegated}),
    )
