"""From a cell's tensors to its verdict, its gap table and its culprits."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.fx import Node

from opgap.artifacts.facts import Sizing
from opgap.artifacts.files import GAPS, INPUTS, PICTURES, REFERENCE
from opgap.artifacts.records import Comparison
from opgap.artifacts.report.core_wording import why_unsettled
from opgap.artifacts.report.schema import Culprit, OperatorCounts
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.rows import GapRow
from opgap.artifacts.tables.tensors import TensorReader, TensorWriter
from opgap.tasks.engine.blame.accusation import name_culprits
from opgap.tasks.engine.blame.case import Case
from opgap.tasks.engine.blame.culprits import describe_harmless_errors
from opgap.tasks.engine.blame.layers import diagnose, rank_layers
from opgap.tasks.engine.blame.survey import Survey
from opgap.tasks.engine.blame.table import build_table
from opgap.tasks.engine.compare import reporting
from opgap.tasks.engine.compare.choosing import usual_calls
from opgap.tasks.engine.compare.evidence import Evidence
from opgap.tasks.engine.compare.groups import Group, find_groups
from opgap.tasks.engine.compare.half.evaluation import nodes_in_half
from opgap.tasks.engine.handles.reference import record_calls
from opgap.tasks.graphs.state import StateLog


def compare(case: Case, folder: Path) -> Comparison:
    """Writes the gap table and the pictures into the folder."""
    facts, capture, verdict = case.model.facts, case.capture, case.verdict
    with contextlib.ExitStack() as files:
        # A pass without tensors has nothing to explain, and is spared loading the programs.
        survey = Survey(case, _open_evidence(case, folder, files) if case.tapped else {})
        survey.run()
        layers = rank_layers(survey) if facts.prompts else []
        culprits, pictures = name_culprits(survey, layers)

    sizes, warnings = [], list[str]()
    if not (verdict.failing_samples or culprits):
        warnings += describe_harmless_errors(case, survey.measured)
    if capture and capture.passes > 1 and capture.is_faithful and not capture.is_exact:
        warnings.append(
            f"To save memory, the operators' tensors were read in {capture.passes} passes, which"
            " round differently. So an operator at the end of a pass can show a larger local gap"
            " than it has. For fewer passes, raise 'tap_memory_mb'."
        )
    if verdict.is_excused and not (capture or facts.constant_outputs):
        warnings.append("Its operators were not measured, so a fault could hide among the noise.")
    if sizing := facts.sizing:
        unsettled = "only x86 has run it" if why_unsettled(case.replay.on_arm) else None
        tried = [case.fixed_size] if case.fixed_size else sizing.distinct
        sizes = [
            reporting.size_report(verdict, sizing, size, case.replay.left_out, unsettled)
            for size in tried
        ]
        warnings += filter(None, [reporting.stale_state(verdict, sizing)])
        culprits = [_with_sizes(it, sizing, survey) for it in culprits]

    table = build_table(survey)
    write_rows(folder / GAPS, GapRow, table)
    (folder / PICTURES).write_text(pictures.model_dump_json())
    is_gap = bool(culprits) or not verdict.passes
    if generation := reporting.generation_report(verdict, case.replay.free_runs):
        diagnosis = diagnose(culprits, survey.state, case.operators) if is_gap else None
        generation = generation.model_copy(update={"layers": tuple(layers), "diagnosis": diagnosis})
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
        state=tuple(survey.state),
        generation=generation,
        metrics=tuple(reporting.metric_reports(verdict)),
        flips=tuple(verdict.flips),
        unseen=reporting.unseen_report(verdict, case.unseen),
        is_excused=verdict.is_excused,
        has_reference=(folder / REFERENCE).exists(),
    )


def _open_evidence(case: Case, folder: Path, files: contextlib.ExitStack) -> dict[str, Evidence]:
    readers = [files.enter_context(case.model.read(REFERENCE))]
    if _record_unusual_calls(case, readers[0], folder / REFERENCE):
        readers.append(files.enter_context(TensorReader(folder / REFERENCE)))
    inputs = files.enter_context(case.model.read(INPUTS))
    device = files.enter_context(TensorReader(case.tensors))
    return {
        name: Evidence(
            case.reference[name],
            case.lowered[name],
            _groups(case, name),
            interface,
            case.target.numerics,
            case.target.casts_to,
            inputs,
            readers,
            device,
            _in_half(case, name),
        )
        for name, interface in case.model.facts.interfaces.items()
    }


def _in_half(case: Case, method: str) -> set[Node]:
    if not (case.target.varies_by_core and case.replay.may_compute_in_half):
        return set()
    return nodes_in_half(case.lowered[method], case.placements)


def _groups(case: Case, method: str) -> dict[Node, Group]:
    capture, dtype = case.capture, case.target.computes_in
    narrowed = {
        handle: getattr(torch, dtype)
        for handle, place in case.placements.items()
        if dtype and place.partition is not None
    }
    taps = [tap for tap in capture.taps if tap.method == method] if capture else []
    writes = [row for row in case.operators if row.writes and row.method == method and capture]
    programs = case.lowered[method], case.reference[method]
    groups = find_groups(*programs, taps, narrowed, writes, case.rescaled)
    return {group.node: group for group in groups}


def _record_unusual_calls(case: Case, usual: TensorReader, path: Path) -> bool:
    """The float model's tensors, of the calls that were tapped for this target alone."""
    model = case.model
    lacking = {at: {*calls} - usual_calls(model.facts, at) for at, calls in case.tapped.items()}
    if not any(lacking.values()):
        return False
    with TensorWriter(path) as writer:
        for number in filter(lacking.get, lacking):
            log = StateLog(usual.state(number))
            record_calls(writer, model, case.reference, number, lacking[number], log)
    return True


def _with_sizes(culprit: Culprit, sizing: Sizing, survey: Survey) -> Culprit:
    failing = set(survey.verdict.failing_samples)
    # Rounding has no samples of its own, so it takes all those that fail.
    faulty = survey.faulty_samples[culprit.handles[-1]]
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
