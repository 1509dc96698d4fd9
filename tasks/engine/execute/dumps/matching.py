"""Finds each operator's output among the tensors of a dump.

Handles narrow it down to a few. What they leave open is settled by closeness to the reference:
whether a fusion swallowed the next operator, which output of a delegate it is, and its layout.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from opgap.artifacts.records import Tap
from opgap.artifacts.tables.rows import HandleRow, PlanRow
from opgap.tasks.engine.execute.dumps.candidates import DumpedTensor
from opgap.tasks.engine.execute.dumps.etdump import Logged
from opgap.tasks.graphs.encoding import Encoding
from opgap.tasks.graphs.gaps import measure


@dataclass(frozen=True)
class Match:
    tap: Tap
    node: Node
    candidate: DumpedTensor
    reading: int

    def value(self, logged: Logged) -> torch.Tensor | None:
        """As a tap there would have returned it. None if it cannot be, or was not logged."""
        if self.candidate.place not in logged.tensors:
            return None
        tensor = self.candidate.readings(logged.tensors[self.candidate.place])[self.reading]
        dtype, encoding = self.node.meta["val"].dtype, self._tap_encoding()
        if self.candidate.encoding and not tensor.is_floating_point():
            tensor = self.candidate.encoding.dequantize(tensor)
        if encoding and tensor.is_floating_point():
            return encoding.quantize(tensor).to(dtype)
        return tensor.to(dtype) if tensor.is_floating_point() == dtype.is_floating_point else None

    def real_value(self, logged: Logged) -> torch.Tensor | None:
        value, encoding = self.value(logged), self._tap_encoding()
        return encoding.dequantize(value) if encoding and value is not None else value

    def _tap_encoding(self) -> Encoding | None:
        if self.tap.scale is None:
            return None
        scale, zero_point, low, high = self.node.args[1:5]
        return Encoding(scale=scale, zero_point=zero_point, low=low, high=high)


class Matcher:
    def __init__(
        self, taps: Mapping[Node, Tap], plan: Sequence[PlanRow], operators: Sequence[HandleRow]
    ) -> None:
        self.matches: dict[Tap, Match] = {}
        self._taps: dict[int, list[tuple[Node, Tap]]] = defaultdict(list)
        for node, tap in taps.items():
            self._taps[tap.debug_handle].append((node, tap))
        self._rows = {row.node_id: row for row in plan}
        own = [row for row in plan if row.is_own]
        self._inner: set[str] = set()
        """Nodes after which their own operator computes further."""
        for row in reversed(own):
            if row.is_compute or row.node_id in self._inner:
                sources = filter(None, map(self._operator_behind, row.inputs))
                self._inner.update(
                    it.node_id for it in sources if it.debug_handle == row.debug_handle
                )
        self._swallowed = _swallowed_readers(operators, {row.debug_handle for row in own})

    def extend(
        self,
        candidates: Iterable[DumpedTensor],
        logged: Logged,
        reference: Callable[[Tap], torch.Tensor | None],
    ) -> None:
        """Matches the taps that are still open, as those in a branch not yet taken are."""
        ranked = []
        for candidate in candidates:
            for match, is_direct in self._options(candidate, logged):
                right, value = reference(match.tap), match.real_value(logged)
                if right is not None and value is not None and right.shape == value.shape:
                    # A later instruction of one operator has its result, however wrong that is.
                    order = candidate.place.instruction
                    ranked.append(((is_direct, order, measure(right, value).rank_db), match))
        used = {match.candidate.place for match in self.matches.values()}
        for _, match in sorted(ranked, key=lambda option: option[0], reverse=True):
            if match.tap not in self.matches and match.candidate.place not in used:
                self.matches[match.tap] = match
                used.add(match.candidate.place)

    def _options(self, candidate: DumpedTensor, logged: Logged) -> Iterator[tuple[Match, bool]]:
        readings = range(len(candidate.readings(logged.tensors[candidate.place])))
        for row in candidate.nodes:
            operator = self._operator_behind(row.node_id)
            if operator is None or operator.node_id in self._inner:
                continue
            index = candidate.output_index if operator is row else None
            is_direct = operator is row and len(candidate.nodes) == 1
            handle = operator.debug_handle
            while handle is not None:
                for node, tap in self._taps[handle]:
                    # An operator that was decomposed has its outputs at index 0 of several nodes.
                    if tap not in self.matches and index in (None, 0, tap.output_index):
                        yield from ((Match(tap, node, candidate, n), is_direct) for n in readings)
                handle = self._swallowed.get(handle)

    def _operator_behind(self, node_id: str) -> PlanRow | None:
        """Seen through getitems and through what passes inserted, such as a quantize."""
        row: PlanRow | None = self._rows[node_id]
        while row and not row.is_own:
            row = self._rows[row.inputs[0]] if row.inputs else None
        return row


def _swallowed_readers(operators: Sequence[HandleRow], present: set[int | None]) -> dict[int, int]:
    """For an operator whose only reader is missing from the plan, that reader."""
    readers: dict[int, list[int]] = defaultdict(list)
    for row in operators:
        for source in row.input_handles if row.dtype else ():
            readers[source].append(row.debug_handle)
    return {
        handle: its[0] for handle, its in readers.items() if len(its) == 1 and its[0] not in present
    }
