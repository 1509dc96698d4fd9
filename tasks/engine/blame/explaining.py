"""From a cell's tensors to its verdict, its gap table and its culprits."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.fx import Node

from opgap.artifacts.facts import Sizing
from opgap.artifacts.files import GAPS, INPUTS, PICTURES, REFERENCE
from opgap.artifacts.records import Comparison, Pictures, Replay, TensorCapture
from opgap.artifacts.report.calls import LayerGap, StateGap
from opgap.artifacts.report.schema import Culprit, OperatorCounts
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.placement import Placement
from opgap.artifacts.tables.rows import GapRow, HandleRow
from opgap.artifacts.tables.tensors import TensorReader, TensorWriter
from opgap.configs.dims import Size
from opgap.configs.targets import Target
from opgap.tasks.engine.blame.accusation import name_culprits
from opgap.tasks.engine.blame.culprits import CulpritDescriber
from opgap.tasks.engine.blame.effects import Finding
from opgap.tasks.engine.blame.layers import diagnose, rank_layers
from opgap.tasks.engine.blame.neighbours import retry_neighbours
from opgap.tasks.engine.blame.survey import Survey
from opgap.tasks.engine.blame.table import build_table
from opgap.tasks.engine.compare import reporting
from opgap.tasks.engine.compare.choosing import usual_calls
from opgap.tasks.engine.compare.evidence import Evidence
from opgap.tasks.engine.compare.generation import describe_generation
from opgap.tasks.engine.compare.groups import Group, find_groups, lost_operators
from opgap.tasks.engine.compare.measuring import Measurement
from opgap.tasks.engine.compare.sample_tensors import SampleTensors
from opgap.tasks.engine.compare.state import worst_of_each
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.engine.handles.reference import record_calls
from opgap.tasks.graphs.program import Methods, Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.state import StateLog


@dataclass(frozen=True)
class _Explanation:
    totals: dict[Group, Measurement | str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    faulty_samples: dict[int, set[int]] = field(default_factory=dict)
    culprits: Sequence[Culprit] = ()
    pictures: Pictures = field(default_factory=Pictures)
    doubts: Sequence[str] = ()
    state: Sequence[StateGap] = ()
    layers: Sequence[LayerGap] = ()


@dataclass(frozen=True)
class Case:
    """All that the earlier stages found out about a cell."""

    name: str
    target: Target
    verdict: Judgement
    model: ModelData
    operators: Sequence[HandleRow]
    placements: dict[int, Placement]
    programs: Callable[[], tuple[Methods, Methods]]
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
    unseen: Sequence[int] = ()
    """The samples that a search for this program has set aside."""


def compare(case: Case, folder: Path) -> Comparison:
    """Writes the gap table and the pictures into the folder."""
    facts, capture = case.model.facts, case.capture
    verdict = case.verdict
    # A pass without tensors has nothing to explain, and is spared loading the programs.
    found = _explain(case, folder) if capture or verdict.failing_samples else _Explanation()

    culprits, sizes, warnings = found.culprits, [], [*found.doubts]
    if capture and capture.passes > 1 and capture.is_faithful and not capture.is_exact:
        warnings.append(
            f"The taps took {capture.passes} passes, which round differently. That adds to the"
            " local gap where one pass ends. For fewer passes, raise 'tap_memory_mb'."
        )
    if verdict.is_excused and not (capture or facts.constant_outputs):
        warnings.append("Its operators were not measured, so a fault could hide among the noise.")
    if sizing := facts.sizing:
        tried = [case.fixed_size] if case.fixed_size else sizing.distinct
        sizes = [
            reporting.size_report(verdict, sizing, size, case.replay.left_out) for size in tried
        ]
        warnings += filter(None, [reporting.stale_state(verdict, sizing)])
        culprits = [_with_sizes(it, sizing, verdict, found.faulty_samples) for it in culprits]

    reason = None if capture else case.why_no_capture
    table = build_table(case.operators, case.placements, found.totals, found.findings, reason)
    write_rows(folder / GAPS, GapRow, table)
    (folder / PICTURES).write_text(found.pictures.model_dump_json())
    is_gap = bool(culprits) or not verdict.passes
    if generation := describe_generation(verdict, case.replay.free_runs):
        by_handle = {row.debug_handle: row for row in case.operators}
        diagnosis = diagnose(culprits, found.state, by_handle) if is_gap else None
        generation = generation.model_copy(
            update={"layers": tuple(found.layers), "diagnosis": diagnosis}
        )
    return Comparison(
        verdict="gap" if is_gap else "pass",
        why_unjudged=reporting.why_unjudged(verdict, case.replay, capture),
        sqnr_db=verdict.overall.sqnr_db,
        outputs=tuple(reporting.output_reports(verdict)),
        operators=_count(table),
        culprits=tuple(culprits),
        # An import has no other run of the program to compare its outputs with.
        taps_faithful=capture.is_faithful if capture and case.outputs != case.tensors else None,
        captured_by=capture.method if capture else None,
        warnings=tuple(warnings),
        sizes=tuple(sizes),
        by_sample={sample: gap.sqnr_db for sample, gap in verdict.gaps.items()},
        failing_samples=tuple(verdict.failing_samples or {it.sample for it in culprits}),
        calls=tuple(reporting.call_reports(verdict)),
        error_grows=reporting.error_grows(verdict),
        state=tuple(found.state),
        generation=generation,
        metrics=tuple(reporting.metric_reports(verdict)),
        flips=tuple(verdict.flips),
        unseen=reporting.unseen_report(verdict, case.unseen),
        is_excused=verdict.is_excused,
        has_reference=(folder / REFERENCE).exists(),
    )


def _explain(case: Case, folder: Path) -> _Explanation:
    (reference, lowered), verdict, facts = case.programs(), case.verdict, case.model.facts
    operators = {row.debug_handle: row for row in case.operators}
    lost = {it for name in reference for it in lost_operators(lowered[name], reference[name])}
    describer = CulpritDescriber(
        case.name,
        facts,
        case.target,
        lowered,
        operators,
        case.placements,
        case.hiding_handles,
        lost,
        case.is_rewritten,
        verdict.failing_parts,
    )
    known = case.capture.calls if case.capture else dict.fromkeys(verdict.calls, ())
    tapped: Mapping[int, Sequence[int]] = known or dict.fromkeys(verdict.calls, (0,))
    with contextlib.ExitStack() as files:
        readers = [files.enter_context(case.model.read(REFERENCE))]
        if _record_unusual_calls(case.model, reference, tapped, readers[0], folder / REFERENCE):
            readers.append(files.enter_context(TensorReader(folder / REFERENCE)))
        inputs = files.enter_context(case.model.read(INPUTS))
        device = files.enter_context(TensorReader(case.tensors))
        evidence = {
            name: Evidence(
                reference[name],
                lowered[name],
                _groups(case, name, lowered[name], reference[name]),
                interface,
                case.target.numerics,
                case.target.casts_to,
                inputs,
                readers,
                device,
            )
            for name, interface in facts.interfaces.items()
        }

        @functools.lru_cache(1)
        def tensors_of(number: int) -> SampleTensors:
            return SampleTensors(evidence, facts, number, tapped.get(number, ()))

        survey = Survey(verdict, operators)
        for number in dict.fromkeys(
            [*verdict.failing_samples, *verdict.inspected_samples, *verdict.calls]
        ):
            if number in tapped:
                survey.add(tensors_of(number))
        # What unfaithful taps show cannot overrule the shipped program's pass.
        counts = verdict.failing_samples or (case.capture and case.capture.is_faithful)
        totals = survey.totals
        findings = retry_neighbours(tensors_of, survey.findings if counts else [], verdict)
        layers = rank_layers(tensors_of, verdict, totals, operators) if facts.prompts else []
        hidden = [it for it in survey.hidden.findings if counts or not it.suspect.is_fault]
        culprits, pictures = name_culprits(
            tensors_of, verdict, totals, findings, hidden, layers, describer
        )
    doubts = [] if verdict.failing_samples or culprits else [*describer.doubts(totals)]
    state = worst_of_each(survey.state)
    sketches = tuple(filter(None, survey.sketches.values()))
    pictures = pictures.model_copy(update={"by_operator": sketches})
    return _Explanation(
        totals,
        [*findings, *hidden],
        survey.faulty_samples,
        culprits,
        pictures,
        doubts,
        state,
        layers,
    )


def _groups(case: Case, method: str, lowered: Program, reference: Program) -> dict[Node, Group]:
    capture, dtype = case.capture, case.target.computes_in
    narrowed = {
        handle: getattr(torch, dtype)
        for handle, place in case.placements.items()
        if dtype and place.partition is not None
    }
    taps = [tap for tap in capture.taps if tap.method == method] if capture else []
    writes = [row for row in case.operators if row.writes and row.method == method and capture]
    return {group.node: group for group in find_groups(lowered, reference, taps, narrowed, writes)}


def _record_unusual_calls(
    model: ModelData,
    methods: Methods,
    tapped: Mapping[int, Sequence[int]],
    usual: TensorReader,
    path: Path,
) -> bool:
    """The float model's tensors, of the calls that were tapped for this target alone."""
    lacking = {
        number: {*calls} - usual_calls(model.facts, number) for number, calls in tapped.items()
    }
    if not any(lacking.values()):
        return False
    with TensorWriter(path) as writer:
        for number in filter(lacking.get, lacking):
            record_calls(
                writer, model, methods, number, lacking[number], StateLog(usual.state(number))
            )
    return True


def _with_sizes(
    culprit: Culprit, sizing: Sizing, verdict: Judgement, faulty_samples: dict[int, set[int]]
) -> Culprit:
    failing = set(verdict.failing_samples)
    # Rounding has no samples of its own, so it takes all those that fail.
    faulty = faulty_samples[culprit.handles[-1]]
    own = failing & faulty or failing or faulty
    sizes = [sizing.of_sample[sample] for sample in own]
    return culprit.model_copy(update={"sizes": tuple(it for it in sizing.distinct if it in sizes)})


def _count(table: Sequence[GapRow]) -> OperatorCounts:
    compute = [row for row in table if row.is_compute]
    return OperatorCounts(
        total=len({row.debug_handle for row in compute}),
        measured=len({row.debug_handle for row in compute if row.status != "unmeasured"}),
        delegated=len({row.debug_handle for row in compute if row.delegated}),
    )
