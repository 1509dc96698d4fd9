"""The gap stage's work."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opgap.artifacts import results
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.parquet import read_rows, write_rows
from opgap.artifacts.placement import Placement, place_operators
from opgap.artifacts.progress import Progress
from opgap.artifacts.report import Culprit, OperatorCounts, OutputGap
from opgap.artifacts.results import Captured, Compared, Executed, Pictures, Sizing
from opgap.artifacts.store import Store, Stored
from opgap.artifacts.tables import GapRow, HandleRow, PlanRow
from opgap.artifacts.tensors import TensorReader
from opgap.configs.sweep import Cell
from opgap.configs.targets import ImportedTarget
from opgap.tasks.backends.base import load_backend
from opgap.tasks.gap.accusation import name_culprits
from opgap.tasks.gap.blame import Finding, investigate, worth_another_look
from opgap.tasks.gap.culprits import Narrator
from opgap.tasks.gap.groups import Group, find_groups, lost_operators
from opgap.tasks.gap.measuring import Measurement, measure_groups
from opgap.tasks.gap.metrics import worst
from opgap.tasks.gap.sample import Evidence, Sample
from opgap.tasks.gap.table import build_table, fold
from opgap.tasks.gap.verdict import Verdict, judge
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import load_program

_MOST_SAMPLES_INVESTIGATED = 3


@dataclass(frozen=True)
class _Explanation:
    totals: dict[Group, Measurement | str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    faulty_samples: dict[int, set[int]] = field(default_factory=dict)
    culprits: Sequence[Culprit] = ()
    pictures: Pictures = field(default_factory=lambda: Pictures(by_culprit=()))
    doubts: Sequence[str] = ()


def compare(
    store: Store,
    cell: Cell,
    progress: Progress,
    capture: Captured | None,
    hiding_handles: Sequence[int],
) -> Compared:
    exported, handled, partitioned, executed = (
        progress.export,
        progress.handles,
        progress.partition,
        progress.execute,
    )
    assert exported and handled and partitioned and executed  # noqa: PT018
    limit_db = cell.limit_db(exported.is_quantized)
    tensors, is_imported = capture or executed.shipped, isinstance(cell.target, ImportedTarget)
    operators = read_rows(store.path(handled, results.HANDLES), HandleRow)
    placements = place_operators(
        read_rows(store.path(partitioned, results.PLAN), PlanRow), operators
    )
    verdict = judge(store, exported, executed.shipped, limit_db)
    found = _Explanation()
    # A pass without tensors has nothing to explain, and is spared loading the programs.
    if capture or verdict.failing_samples:
        with _open_evidence(store, cell, progress, capture, tensors, placements) as evidence:
            narrator = Narrator(
                cell.model.name,
                load_backend(cell.target),
                evidence.target,
                {row.debug_handle: row for row in operators},
                placements,
                hiding_handles,
                lost_operators(evidence.target, evidence.reference),
                partitioned.is_rewritten,
            )
            found = _explain(evidence, verdict, narrator, exported.diverging_module)
    culprits, sizes, warnings = found.culprits, [], [*found.doubts]
    if capture and capture.passes > 1 and capture.is_faithful and not capture.is_exact:
        warnings.append(
            f"The taps took {capture.passes} passes, which round differently. That adds to the"
            " local gap where one pass ends. For fewer passes, raise 'tap_memory_mb'."
        )
    if sizing := exported.sizing:
        tried = [partitioned.fixed_size] if partitioned.fixed_size else sizing.distinct
        sizes = [verdict.at_size(sizing, size, executed.shipped.left_out) for size in tried]
        warnings += filter(None, [verdict.stale_state(sizing)])
        culprits = [_with_sizes(it, sizing, verdict, found.faulty_samples) for it in culprits]
    no_taps_reason = None if capture else _why_untapped(executed)
    table = build_table(operators, placements, found.totals, found.findings, no_taps_reason)
    overall = worst(verdict.by_output)
    with store.draft() as draft:
        write_rows(draft / results.GAPS, GapRow, table)
        (draft / results.PICTURES).write_text(found.pictures.model_dump_json())
        compared = Compared(
            entry=f"gaps/{content_key(sorted(map(file_digest, draft.iterdir())))}",
            verdict="gap" if verdict.failing_samples else "pass",
            sqnr_db=overall.sqnr_db,
            outputs=tuple(
                OutputGap(
                    name=name,
                    sqnr_db=gap.sqnr_db,
                    max_abs_error=gap.max_abs_error,
                    problem=gap.problem(limit_db),
                )
                for name, gap in zip(exported.output_names, verdict.by_output, strict=True)
            ),
            operators=_count(table),
            culprits=tuple(culprits),
            # An import has no other run of the program to compare its outputs with.
            taps_faithful=capture.is_faithful if capture and not is_imported else None,
            captured_by=capture.method if capture else None,
            tensors=Stored(entry=tensors.entry),
            warnings=tuple(warnings),
            sizes=tuple(sizes),
            by_sample={sample: worst(gaps).sqnr_db for sample, gaps in verdict.gaps.items()},
            failing_samples=tuple(verdict.failing_samples),
        )
        return store.commit(draft, compared)


def _explain(
    evidence: Evidence, verdict: Verdict, narrator: Narrator, diverging_module: str | None
) -> _Explanation:
    totals, findings, faulty_samples = _measure(evidence, verdict)
    named = name_culprits(evidence, verdict, totals, findings, narrator, diverging_module)
    doubts = [] if verdict.failing_samples else [*narrator.doubts(totals)]
    return _Explanation(totals, findings, faulty_samples, *named, doubts)


def _why_untapped(executed: Executed) -> str:
    if executed.is_spared:
        return "only failing cells were tapped. To measure this one, run it with --taps all"
    return f"the tapped program failed: {executed.tap_failure or executed.dump_failure}"


@contextlib.contextmanager
def _open_evidence(
    store: Store,
    cell: Cell,
    progress: Progress,
    capture: Captured | None,
    tensors: Stored,
    placements: dict[int, Placement],
) -> Iterator[Evidence]:
    exported, handled, partitioned = progress.export, progress.handles, progress.partition
    assert exported and handled and partitioned  # noqa: PT018
    reference = target = Program(load_program(store, handled, exported))
    if partitioned.program.entry != handled.entry:
        target = Program(load_program(store, partitioned.program, exported))
    in_half = {
        handle
        for handle, place in placements.items()
        if cell.target.computes_in_half and place.partition is not None
    }
    groups = find_groups(target, reference, capture.taps if capture else (), in_half)
    with (
        TensorReader(store.path(exported, results.INPUTS)) as inputs,
        TensorReader(store.path(handled, results.REFERENCE)) as reference_tensors,
        TensorReader(store.path(tensors, results.DEVICE)) as device_tensors,
    ):
        yield Evidence(
            reference=reference,
            target=target,
            groups={group.node: group for group in groups},
            arguments=exported.arguments,
            precision=cell.target.precision,
            casts_to_half=cell.target.casts_to_half,
            inputs=inputs,
            reference_tensors=reference_tensors,
            device_tensors=device_tensors,
        )


def _measure(
    evidence: Evidence, verdict: Verdict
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
        sample = Sample(evidence, number)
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
    culprit: Culprit, sizing: Sizing, verdict: Verdict, faulty_samples: dict[int, set[int]]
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
