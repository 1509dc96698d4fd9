"""Measures every group on every tapped call, and tries the errors of the worst samples."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from opgap.artifacts.records import Sketch
from opgap.artifacts.report.calls import StateGap
from opgap.tasks.engine.blame.case import Case
from opgap.tasks.engine.blame.effects import Finding, investigate, worth_another_look
from opgap.tasks.engine.blame.hidden import hidden_faults
from opgap.tasks.engine.blame.neighbours import retry_neighbours
from opgap.tasks.engine.blame.pictures import sketch
from opgap.tasks.engine.compare.evidence import Evidence
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.measuring import Measurement, measure_groups
from opgap.tasks.engine.compare.sample_tensors import SampleTensors
from opgap.tasks.engine.compare.state import compare_state, worst_of_each
from opgap.tasks.graphs.forks import map_in_forks

_WORSE_DB = 6.0


class Survey:
    def __init__(self, case: Case, evidence: Mapping[str, Evidence]) -> None:
        self.case, self.verdict = case, case.verdict
        self.tensors_of = functools.lru_cache(1)(
            lambda at: SampleTensors(evidence, case.model.facts, at, case.tapped.get(at, ()))
        )
        self.results: dict[Group, Measurement | str] = {}
        """The worst over samples and calls, or the reason that there is no measurement."""
        self.findings: list[Finding] = []
        self.hidden: list[Finding] = []
        """Errors inside a program whose outputs pass."""
        self.state: list[StateGap] = []
        self.faulty_samples: dict[int, set[int]] = defaultdict(set)
        """By handle, those on which an operator is wrong beyond rounding."""
        self.sketches: dict[Group, Sketch | None] = {}
        """Of the first call on which each was measured, unless a later one was clearly worse."""
        self._sketched_db: dict[Group, float] = {}
        self._known_faults: set[Group] = set()
        self._tried_db: dict[Group, float] = {}
        self._tried_as_hidden: set[Group] = set()

    @property
    def measured(self) -> dict[Group, Measurement]:
        return {group: it for group, it in self.results.items() if isinstance(it, Measurement)}

    def run(self) -> None:
        verdict, capture = self.verdict, self.case.capture
        worst_first = [*verdict.failing_samples, *verdict.inspected_samples, *verdict.calls]
        tapped = self.case.tapped
        numbers = [it for it in dict.fromkeys(worst_first) if it in tapped]
        calls = [(number, call) for number in numbers for call in sorted(tapped[number])]
        results = map_in_forks(self._measure, calls, self.case.processes)
        for number in numbers:
            by_call = {
                call: self._note(number, call, next(results)) for call in sorted(tapped[number])
            }
            self._add(self.tensors_of(number), by_call)
        # What unfaithful taps show cannot overrule the shipped program's pass.
        if not (verdict.failing_samples or (capture and capture.is_faithful)):
            self.findings, self.hidden = [], [it for it in self.hidden if not it.suspect.is_fault]
        self.findings = retry_neighbours(self.tensors_of, self.findings, verdict)

    def _add(
        self, sample_tensors: SampleTensors, by_call: Mapping[int, dict[Group, Measurement]]
    ) -> None:
        verdict, number = self.verdict, sample_tensors.number
        state = compare_state(sample_tensors, self.case.by_handle, verdict.limit_db)
        self.state = worst_of_each([*self.state, *state])
        if verdict.passes:
            self.hidden += hidden_faults(sample_tensors, by_call, verdict, self._tried_as_hidden)
        if not (number in verdict.failing_samples or verdict.tokens or verdict.is_excused):
            return
        own: dict[Group, Measurement] = {}
        for measured in by_call.values():
            own.update((group, _merged(own.get(group), it)) for group, it in measured.items())
        if number not in verdict.inspected_samples:
            known = self._known_faults
            own = {group: it for group, it in own.items() if it.is_fault and group not in known}
        if own := worth_another_look(own, self.findings, self._tried_db):
            self._tried_db.update((group, it.own_db) for group, it in own.items())
            self._known_faults.update(group for group, it in own.items() if it.is_fault)
            chosen = {
                call: {it: groups[it] for it in groups if it in own}
                for call, groups in by_call.items()
            }
            failing = [call for call in verdict.first_failing_calls(number) if call in by_call]
            self.findings += investigate(sample_tensors, chosen, failing, verdict)

    def _measure(self, place: tuple[int, int]) -> list[Measurement | str]:
        """In the order of the groups, which cannot leave a fork."""
        return [*measure_groups(self.tensors_of(place[0]).at(place[1])).values()]

    def _note(
        self, number: int, call: int, results: Sequence[Measurement | str]
    ) -> dict[Group, Measurement]:
        measured, tensors = {}, self.tensors_of(number).at(call)
        for group, result in zip(tensors.evidence.groups.values(), results, strict=True):
            total = self.results.get(group)
            if isinstance(result, str):
                # One measurement outweighs any number of reasons.
                self.results[group] = total if isinstance(total, Measurement) else result
                continue
            measured[group], self.results[group] = result, _merged(total, result)
            if result.own_db < self._sketched_db.get(group, math.inf) - _WORSE_DB:
                self._sketched_db[group] = result.own_db
                self.sketches[group] = sketch(tensors, group)
            for handle in group.handles if result.is_fault else ():
                self.faulty_samples[handle].add(tensors.number)
        return measured


def _merged(total: Measurement | str | None, result: Measurement) -> Measurement:
    return total.merged(result) if isinstance(total, Measurement) else result
