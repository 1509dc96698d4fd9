"""Ranks each group's own error by what it alone does to the float model's outputs."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from opgap.tasks.engine.blame.narrowing import narrow_down
from opgap.tasks.engine.comparing.evidence import Change, SampleTensors
from opgap.tasks.engine.comparing.groups import Group
from opgap.tasks.engine.comparing.measuring import Measurement
from opgap.tasks.engine.metrics import EXACT_DB, Gap, measure, worst
from opgap.tasks.graphs.operators import is_random
from opgap.tasks.graphs.program import Evaluation

MOST_ROUNDING_CULPRITS = 10
_MOST_SHARED_CULPRITS = 5
_NEAR_DB = 10.0
_CLEAN_DB = 120.0
# Each trial is a forward pass, so without a bound the time would grow with the square of the graph.
_MOST_TRIALS = 96
_LEADING_SUSPECTS = 16
_LARGER_DB = 3.0


@dataclass(frozen=True)
class Suspect:
    """One group's fault, or else all of its rounding, on one sample."""

    group: Group
    measurement: Measurement
    sample: int
    is_fault: bool


@dataclass(frozen=True)
class Finding:
    suspect: Suspect
    effect: Gap
    """The outputs of the float model with this one error, against those without."""
    fails_alone: bool

    @property
    def rank(self) -> tuple[bool, float, bool, float]:
        own_db = self.suspect.measurement.own_db
        return not self.fails_alone, self.effect.rank_db, not self.suspect.is_fault, own_db


def investigate(
    sample: SampleTensors, measurements: dict[Group, Measurement], limit_db: float
) -> list[Finding]:
    outputs = Evaluation(sample.evidence.reference, sample.inputs, sample.reference_value).outputs()

    def try_out(suspects: Sequence[Suspect]) -> Finding:
        gaps = _effect(sample, suspects, outputs)
        return Finding(suspects[0], worst(gaps), any(gap.problem(limit_db) for gap in gaps))

    def suspects(is_fault: bool) -> list[Suspect]:
        return [
            Suspect(group, measured, sample.number, is_fault)
            for group, measured in measurements.items()
            if (measured.is_fault if is_fault else _has_rounding(measured))
        ]

    findings = _try_each(suspects(is_fault=True), try_out)
    if not sample.evidence.precision.is_full or not any(found.fails_alone for found in findings):
        findings += _try_each(suspects(is_fault=False), try_out)
    return findings


def worth_another_look(
    measurements: dict[Group, Measurement], findings: Sequence[Finding], seen_db: dict[Group, float]
) -> dict[Group, Measurement]:
    """On a further sample: faults, the leading suspects, and errors that are larger than before."""
    ranked = dict.fromkeys(it.suspect.group for it in sorted(findings, key=lambda it: it.rank))
    leading = set(itertools.islice(ranked, _LEADING_SUSPECTS))
    return {
        group: measured
        for group, measured in measurements.items()
        if measured.is_fault
        or group in leading
        or measured.own_db < seen_db.get(group, math.inf) - _LARGER_DB
    }


def select_culprits(findings: Sequence[Finding], limit_db: float) -> list[Finding]:
    """Worst first. Those that fail alone, or else the largest shares of an error that adds up."""
    by_operator: dict[tuple[int, bool], Finding] = {}
    for finding in sorted(findings, key=lambda found: found.rank):
        suspect = finding.suspect
        # An overflow shows both as a fault and as the cost of fp16, and is one culprit.
        is_fault = suspect.is_fault and not suspect.measurement.overflow
        by_operator.setdefault((suspect.group.tap.debug_handle, is_fault), finding)
    ranked = list(by_operator.values())
    if not ranked:
        return []
    if not ranked[0].fails_alone:
        near_worst = ranked[0].effect.rank_db + _NEAR_DB
        return [found for found in ranked if found.effect.rank_db <= near_worst][
            :_MOST_SHARED_CULPRITS
        ]
    rounding = [found for found in ranked if found.fails_alone and not found.suspect.is_fault]
    faults = [
        found
        for found in ranked
        if found.suspect.is_fault
        and (found.fails_alone or found.effect.rank_db < limit_db + _NEAR_DB)
    ]
    return sorted(faults + rounding[:MOST_ROUNDING_CULPRITS], key=lambda found: found.rank)


def explains(findings: Sequence[Finding], observed: Gap) -> bool:
    """Whether the errors that were found could add up to the gap in the shipped outputs."""
    if any(found.fails_alone for found in findings):
        return True
    if observed.mismatches:
        # An integer output flips or does not, so shares of the error cannot be summed.
        return bool(findings)
    noise = sum(10 ** (-found.effect.rank_db / 10) for found in findings)
    return noise > 0 and -10 * math.log10(noise) <= observed.rank_db + _NEAR_DB


def largest_jump(totals: dict[Group, Measurement]) -> tuple[Group, float] | None:
    """The group at which the accumulated error grows most, and the SQNR that reaches it."""
    level = {
        group.node: max(total.accumulated.rank_db, -EXACT_DB)
        for group, total in totals.items()
        if total.accumulated
    }
    # Float rounding starts near this, and the fall from an exact input to it is no jump.
    arriving = {
        group: min([_CLEAN_DB, *(level[node] for node in group.reads if node in level)])
        for group in totals
        if group.node in level
    }
    return max(arriving.items(), key=lambda pair: pair[1] - level[pair[0].node], default=None)


def _has_rounding(measured: Measurement) -> bool:
    return bool(measured.quantization and not measured.quantization.is_exact) or (
        _local_is_rounding(measured) and not measured.local.is_exact
    )


def _local_is_rounding(measured: Measurement) -> bool:
    return not (measured.is_fault or measured.reads_broken_input)


def _try_each(
    suspects: list[Suspect], try_out: Callable[[Sequence[Suspect]], Finding]
) -> list[Finding]:
    likely = narrow_down(suspects, lambda run: try_out(run).rank, _MOST_TRIALS)
    return [try_out([suspect]) for suspect in likely]


def changes_of(sample: SampleTensors, suspect: Suspect) -> list[Change]:
    if suspect.is_fault:
        return [sample.local(suspect.group)]
    quantization = sample.quantization(suspect.group)
    local = sample.local(suspect.group) if _local_is_rounding(suspect.measurement) else None
    return [change for change in (quantization, local) if change]


def _effect(
    sample: SampleTensors,
    suspects: Sequence[Suspect],
    outputs: Sequence[torch.Tensor],
) -> list[Gap]:
    order = sample.evidence.order
    at = {suspect.group.reference_node: suspect for suspect in suspects}
    first = min(order[node] for node in at)

    def known(node: Node) -> torch.Tensor | None:
        is_unaffected = order[node] < first or (is_random(node) and node not in at)
        return sample.reference_value(node) if is_unaffected else None

    def adjust(node: Node, value: torch.Tensor) -> torch.Tensor:
        for change in changes_of(sample, at[node]) if node in at else ():
            value = change.apply(value)
        return value

    try:
        changed = Evaluation(sample.evidence.reference, sample.inputs, known, adjust).outputs()
    except (RuntimeError, IndexError, ValueError):
        return [Gap(wrong_shape="the float model cannot run on with this error")]
    return [measure(right, wrong) for right, wrong in zip(outputs, changed, strict=True)]
