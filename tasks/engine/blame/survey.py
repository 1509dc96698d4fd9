"""Measures every group on every tapped call, and tries the errors of the worst samples."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from opgap.artifacts.records import Sketch
from opgap.artifacts.report.calls import StateGap
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.engine.blame.effects import Finding, investigate, worth_another_look
from opgap.tasks.engine.blame.hidden import HiddenFaults
from opgap.tasks.engine.blame.pictures import sketch
from opgap.tasks.engine.blame.table import fold
from opgap.tasks.engine.compare.evidence import CallTensors
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.measuring import Measurement, measure_groups
from opgap.tasks.engine.compare.sample_tensors import SampleTensors
from opgap.tasks.engine.compare.state import compare_state, worst_of_each
from opgap.tasks.engine.compare.verdict import Judgement

_WORSE_DB = 6.0


class Survey:
    def __init__(self, verdict: Judgement, operators: Mapping[int, HandleRow]) -> None:
        self._verdict, self._operators = verdict, operators
        self.totals: dict[Group, Measurement | str] = {}
        self.findings: list[Finding] = []
        self.hidden = HiddenFaults(verdict)
        self.state: list[StateGap] = []
        self.faulty_samples: dict[int, set[int]] = defaultdict(set)
        """By handle, those on which an operator is wrong beyond rounding."""
        self.sketches: dict[Group, Sketch | None] = {}
        """Of the first call on which each was measured, unless a later one was clearly worse."""
        self._sketched_db: dict[Group, float] = {}
        self._known_faults: set[Group] = set()
        self._tried_db: dict[Group, float] = {}

    def add(self, sample_tensors: SampleTensors) -> None:
        """The failing samples come first, and the worst of them first."""
        verdict, number = self._verdict, sample_tensors.number
        self.state = worst_of_each(
            [*self.state, *compare_state(sample_tensors, self._operators, verdict.limit_db)]
        )
        by_call = {call: self._measure(sample_tensors.at(call)) for call in sample_tensors.tapped}
        if verdict.passes:
            self.hidden.add(sample_tensors, by_call)
        if not (number in verdict.failing_samples or verdict.tokens or verdict.is_excused):
            return
        own: dict[Group, Any] = {}
        for measured in by_call.values():
            own.update((group, fold(own.get(group), it)) for group, it in measured.items())
        if number not in verdict.inspected_samples:
            own = {
                group: it
                for group, it in own.items()
                if it.is_fault and group not in self._known_faults
            }
        if own := worth_another_look(own, self.findings, self._tried_db):
            self._tried_db.update((group, it.own_db) for group, it in own.items())
            self._known_faults.update(group for group, it in own.items() if it.is_fault)
            chosen = {
                call: {it: groups[it] for it in groups if it in own}
                for call, groups in by_call.items()
            }
            failing = [call for call in verdict.first_failing_calls(number) if call in by_call]
            self.findings += investigate(sample_tensors, chosen, failing, verdict)

    def _measure(self, tensors: CallTensors) -> dict[Group, Measurement]:
        measured = {}
        for group, result in measure_groups(tensors).items():
            self.totals[group] = fold(self.totals.get(group), result)
            if isinstance(result, Measurement):
                measured[group] = result
                if (
                    group not in self.sketches
                    or result.own_db < self._sketched_db[group] - _WORSE_DB
                ):
                    self._sketched_db[group] = result.own_db
                    self.sketches[group] = sketch(tensors, group)
                for handle in group.handles if result.is_fault else ():
                    self.faulty_samples[handle].add(tensors.number)
        return measured
