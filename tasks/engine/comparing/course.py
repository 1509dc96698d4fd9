"""One sample's calls in their order, with the state that each one meets."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from opgap.artifacts.records import ModelFacts
from opgap.tasks.engine.comparing.evidence import CallTensors, Evidence, States
from opgap.tasks.graphs.state import StateLog

_RECENT_CALLS = 16


class Course:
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

    def _call(self, call: int) -> CallTensors:
        reference, device = (
            States(log.after(call - 1), partial(log.value, call=call))
            for log in (self.reference_log, self.device_log)
        )
        if self._hidden and call:
            device = self._with_hidden_state(device, call)
        return CallTensors(self._evidence[self.methods[call]], self.number, call, reference, device)

    def _with_hidden_state(self, seen: States, call: int) -> States:
        """A delegate keeps it to itself, and is taken to store what its taps say it computed."""
        if call - 1 not in self.tapped or self.at(call - 1).device_state.unknown:
            return replace(seen, unknown=self._hidden)
        last = self.at(call - 1)
        try:
            written = last.in_target(last.device_value).next_state()
        except (RuntimeError, IndexError, ValueError):
            return replace(seen, unknown=self._hidden)
        return replace(seen, before={**last.device_state.before, **written, **seen.before})
