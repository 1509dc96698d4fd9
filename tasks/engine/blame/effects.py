"""Ranks each group's own error by what it alone does to the float model's outputs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from opgap.tasks.engine.blame.injecting import Errors, each_with_errors, with_errors
from opgap.tasks.engine.blame.narrowing import narrow_down
from opgap.tasks.engine.compare.evidence import CallTensors, Deviation
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.measuring import Measurement
from opgap.tasks.engine.compare.sample_tensors import SampleTensors
from opgap.tasks.engine.compare.tokens import compare_logits
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.evaluation import CANNOT_COMPUTE, Evaluation
from opgap.tasks.graphs.gaps import EXACT_DB, Gap, worst

_MOST_ROUNDING_CULPRITS = 10
_MOST_SHARED_CULPRITS = 5
_NEAR_DB = 10.0
_CLEAN_DB = 120.0
# Each trial is a forward pass, so without a bound the time would grow with the square of the graph.
_MOST_TRIALS = 96
_LEADING_SUSPECTS = 16
_LARGER_DB = 3.0
_FEW_TRIALS = 24
_MOST_FAULTY_CALLS = 3
# How far an error is followed through the state.
_MOST_LATER_CALLS = 8

ByCall = Mapping[int, Mapping[Group, Measurement]]


@dataclass(frozen=True)
class Suspect:
    """One group's fault, or else all of its rounding, on one sample."""

    group: Group
    measurement: Measurement
    sample: int
    is_fault: bool
    calls: tuple[int, ...]
    """Those in which it is tried."""
    has_float_inputs: bool = False
    """Or else they are rounded as its producers round them."""


@dataclass(frozen=True)
class Finding:
    suspect: Suspect
    effect: Gap
    """The outputs of the float model with this one error, against those without."""
    fails_alone: bool
    first_call: int
    """The first whose outputs it makes fail, or else the one that it harms most."""
    kl: float | None = None
    """Where those outputs are logits."""

    @property
    def level_db(self) -> float:
        """What it is ranked by. KL grows with the power of the noise that matters."""
        return self.effect.rank_db if self.kl is None else -10 * math.log10(self.kl or 1e-20)

    @property
    def rank(self) -> tuple[bool, float, bool, float]:
        own_db = self.suspect.measurement.own_db
        return not self.fails_alone, self.level_db, not self.suspect.is_fault, own_db


def investigate(
    sample_tensors: SampleTensors,
    measured: ByCall,
    failing_calls: Sequence[int],
    verdict: Judgement,
) -> list[Finding]:
    """Faults are tried where they show. Rounding is tried in the calls that lead up to a gap."""
    # A language model's forward pass takes longer than most.
    most_trials = _FEW_TRIALS if sample_tensors.facts.prompts else _MOST_TRIALS
    try_out = partial(_try_runs, sample_tensors, verdict)
    windows = [_leading_up_to(sample_tensors, call) for call in failing_calls]
    faults = _suspects_in(sample_tensors, measured, True, {it for calls in windows for it in calls})
    findings = _try_each(faults, try_out, most_trials)
    is_full = sample_tensors.at(0).evidence.precision.is_full
    if not is_full or not any(found.fails_alone for found in findings):
        for window in windows:
            rounding = _suspects_in(sample_tensors, measured, False, window)
            findings += _try_each(rounding, try_out, most_trials)
    return findings


def try_alone(sample_tensors: SampleTensors, verdict: Judgement, suspect: Suspect) -> Finding:
    return _try_runs(sample_tensors, verdict, [[suspect]])[0]


def _try_runs(
    sample_tensors: SampleTensors, verdict: Judgement, runs: Sequence[Sequence[Suspect]]
) -> list[Finding]:
    """The suspects of a run are tried together. Its finding is the first one's."""
    by_call, found = defaultdict[int, list[int]](list), {}
    for at, run in enumerate(runs):
        by_call[min(call for it in run for call in it.calls)].append(at)
    for call, places in by_call.items():
        tensors = sample_tensors.at(call)
        trials = [_errors_of(tensors, runs[at]) for at in places]
        begun = each_with_errors(tensors, trials, bool(sample_tensors.facts.prompts))
        for at in places:
            found[at] = _finding(sample_tensors, verdict, runs[at], next(begun))
    return [found[at] for at in range(len(runs))]


def _finding(
    sample_tensors: SampleTensors,
    verdict: Judgement,
    suspects: Sequence[Suspect],
    first: Evaluation,
) -> Finding:
    found = []
    for call, gaps, kl in _effects(sample_tensors, verdict, suspects, first):
        fails = any(gap.problem(verdict.limit_db) for gap in gaps)
        if kl is not None:
            fails = kl > verdict.criteria.tokens.max_kl or (fails and suspects[0].is_fault)
        found.append(Finding(suspects[0], worst(gaps or [Gap(EXACT_DB)]), fails, call, kl))
        if fails:
            break
    return min(found, key=lambda it: it.rank)


def _suspects_in(
    sample_tensors: SampleTensors, measured: ByCall, is_fault: bool, calls: Collection[int]
) -> list[Suspect]:
    """A fault's first few calls count too, wherever they are."""
    found: dict[Group, list[Measurement]] = defaultdict(list)
    for call, groups in sorted(measured.items()):
        for group, it in groups.items():
            is_early = is_fault and len(found.get(group, ())) < _MOST_FAULTY_CALLS
            if (it.is_fault if is_fault else _has_rounding(it)) and (is_early or call in calls):
                found[group].append(it)
    return [
        Suspect(
            group,
            own[0] if is_fault else min(own, key=lambda it: it.own_db),
            sample_tensors.number,
            is_fault,
            tuple(it.call for it in own),
        )
        for group, own in found.items()
    ]


def _leading_up_to(sample_tensors: SampleTensors, last: int) -> range:
    first = last
    while (
        sample_tensors.facts.state
        and first - 1 in sample_tensors.tapped
        and last - first < _MOST_LATER_CALLS
    ):
        first -= 1
    # Between tokens the cache carries little of the rounding, and each call costs a forward pass.
    return range(last if sample_tensors.facts.prompts else first, last + 1)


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
        near_worst = ranked[0].level_db + _NEAR_DB
        return [found for found in ranked if found.level_db <= near_worst][:_MOST_SHARED_CULPRITS]
    rounding = [found for found in ranked if found.fails_alone and not found.suspect.is_fault]
    faults = [
        found
        for found in ranked
        if found.suspect.is_fault
        and (found.fails_alone or found.effect.rank_db < limit_db + _NEAR_DB)
    ]
    return sorted(faults + rounding[:_MOST_ROUNDING_CULPRITS], key=lambda found: found.rank)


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
    return measured.loses_precision or (_is_only_rounded(measured) and not measured.local.is_exact)


def _is_only_rounded(measured: Measurement) -> bool:
    return not (measured.is_fault or measured.reads_broken_input)


def _try_each(
    suspects: list[Suspect],
    try_out: Callable[[Sequence[Sequence[Suspect]]], list[Finding]],
    most_trials: int,
) -> list[Finding]:
    likely = narrow_down(suspects, lambda runs: (it.rank for it in try_out(runs)), most_trials)
    return try_out([[suspect] for suspect in likely])


def deviations_of(tensors: CallTensors, suspect: Suspect) -> list[Deviation]:
    if suspect.is_fault:
        return [tensors.local(suspect.group)]
    if suspect.has_float_inputs:
        return [tensors.quantized_alone(suspect.group)]
    local = tensors.local(suspect.group) if _is_only_rounded(suspect.measurement) else None
    return [change for change in (tensors.quantization(suspect.group), local) if change]


def _errors_of(tensors: CallTensors, suspects: Sequence[Suspect]) -> Errors:
    active = (it for it in suspects if tensors.call in it.calls)
    return {it.group: partial(deviations_of, tensors, it) for it in active}


def _effects(
    sample_tensors: SampleTensors,
    verdict: Judgement,
    suspects: Sequence[Suspect],
    first: Evaluation,
) -> Iterator[tuple[int, list[Gap], float | None]]:
    """Call by call, for as long as the errors can still show. With the KL of logits."""
    calls, state = sorted({call for suspect in suspects for call in suspect.calls}), None
    prompts = sample_tensors.facts.prompts
    follows = sample_tensors.facts.state and any(it.is_fault or it.group.writes for it in suspects)
    for call in range(calls[0], len(sample_tensors.methods)):
        since = call - max(it for it in calls if it <= call)
        if since and (state is None or since > _MOST_LATER_CALLS * bool(follows)):
            state = None
            continue
        tensors = sample_tensors.at(call)
        errors = _errors_of(tensors, suspects)
        try:
            evaluation = first if call == calls[0] else with_errors(tensors, errors, state)
            changed = evaluation.outputs(tensors.evidence.interface.written_inputs)
            is_logits = prompts and sample_tensors.methods[call] == prompts.decoder
            kl = compare_logits(tensors.outputs[0], changed[0]).kl if is_logits else None
            yield call, verdict.compare((sample_tensors.number, call), tensors.outputs, changed), kl
            if sample_tensors.facts.state and (follows or call + 1 in calls):
                state = {**(state or tensors.reference_state.before), **evaluation.next_state()}
        except CANNOT_COMPUTE:
            yield call, [Gap(wrong_shape="the float model cannot run on with this error")], None
            return
