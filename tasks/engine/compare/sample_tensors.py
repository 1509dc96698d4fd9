"""One sample's calls in their order, with the state that each one meets."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import torch

from opgap.artifacts.facts import ModelFacts
from opgap.tasks.engine.compare.evidence import CallTensors, Evidence, JoinedCalls, States
from opgap.tasks.graphs.evaluation import CANNOT_COMPUTE
from opgap.tasks.graphs.state import StateLog
from opgap.tasks.graphs.tensors import read_sequence

_RECENT_CALLS = 16


class SampleTensors:
    def __init__(
        self,
        evidence: Mapping[str, Evidence],
        facts: ModelFacts,
        number: int,
        tapped: Iterable[int],
    ) -> None:
        self._evidence, self.facts, self.number = evidence, facts, number
        self.methods, self.tapped = facts.calls_of(number), sorted(tapped)
        files = evidence[facts.first_method]
        has_writes = any(it.reference.updates for it in evidence.values())
        self.reference_log, self.device_log = (
            StateLog(reader.state(number) if has_writes else ())
            for reader in (files.reference_tensors[0], files.device_tensors)
        )
        self._hidden = {*facts.state} - self.device_log.names
        self.at: Callable[[int], CallTensors] = functools.lru_cache(_RECENT_CALLS)(self._call)

    def joined(self, calls: range) -> JoinedCalls:
        """Several calls take token ids, their positions, and perhaps an encoder's output."""
        inputs = self._inputs(calls[0])
        if len(calls) > 1:
            ids, positions, *_ = zip(*map(self._inputs, calls), strict=True)
            inputs[:2] = torch.cat(ids, 1), torch.cat(positions)
        state = States(self.reference_log.after(calls[0] - 1), lambda name: None)
        evidence = self._evidence[self.methods[calls[0]]]
        return JoinedCalls(evidence, self.number, calls[0], inputs, state, state)

    def _call(self, call: int) -> CallTensors:
        reference, device = (
            States(log.after(call - 1), partial(log.value, call=call))
            for log in (self.reference_log, self.device_log)
        )
        if self._hidden and call:
            device = self._with_hidden_state(device, call)
        evidence, inputs = self._evidence[self.methods[call]], self._inputs(call)
        return CallTensors(evidence, self.number, call, inputs, reference, device)

    def _inputs(self, call: int) -> list[torch.Tensor]:
        return read_sequence(self._evidence[self.methods[call]].inputs, "input", self.number, call)

    def _with_hidden_state(self, seen: States, call: int) -> States:
        """A delegate keeps it to itself, and is taken to store what its taps say it computed."""
        if call - 1 not in self.tapped or self.at(call - 1).device_state.unknown:
            return replace(seen, unknown=self._hidden)
        last = self.at(call - 1)
        try:
            written = last.in_target(last.device_value).next_state()
        except CANNOT_COMPUTE:
            return replace(seen, unknown=self._hidden)
        return replace(seen, before={**last.device_state.before, **written, **seen.before})
