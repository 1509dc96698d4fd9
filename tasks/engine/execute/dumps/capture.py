"""Finds each operator's output among the tensors of a dump, and stores it as a tap's would be.

Handles narrow it down to a few. What they leave open is settled by closeness to the reference:
whether a fusion swallowed the next operator, which output of a delegate it is, and its layout.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from opgap.artifacts.files import REFERENCE
from opgap.artifacts.records import Tap
from opgap.artifacts.tables.placement import place_operators
from opgap.artifacts.tables.rows import HandleRow, PlanRow
from opgap.artifacts.tables.tensors import TensorKey, TensorReader, TensorWriter
from opgap.tasks.engine.execute.dumps.candidates import Candidates, DumpedTensor
from opgap.tasks.engine.execute.dumps.etdump import Logged
from opgap.tasks.engine.execute.dumps.layout import DumpLayout
from opgap.tasks.engine.lower.taps import choose_taps
from opgap.tasks.graphs.encoding import Encoding
from opgap.tasks.graphs.fusions import NORMS_AND_CLAMPS, Fusions
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import from_row, to_row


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
        tensor = self.candidate.real(self.candidate.readings(logged)[self.reading])
        dtype, encoding = self.node.meta["val"].dtype, self._tap_encoding()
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


class DumpCapture:
    def __init__(
        self,
        program: Program,
        plan: Sequence[PlanRow],
        operators: Sequence[HandleRow],
        layout: DumpLayout,
        model: ModelData,
    ) -> None:
        self.plan, self.layout, self.model, self.returned = plan, layout, model, program.returned()
        self._candidates, self._matches = Candidates(plan, layout), dict[Tap, Match]()
        # A backend also dumps the tensor inside a fusion, though the next operator never read it.
        fusions = NORMS_AND_CLAMPS if layout.natives else Fusions()
        self._possible = choose_taps(program, place_operators(plan, operators), fusions)
        self._by_handle: dict[int, list[tuple[Node, Tap]]] = defaultdict(list)
        for node, tap in self._possible.items():
            self._by_handle[tap.debug_handle].append((node, tap))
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
        self._fused_into = _fused_readers(operators, {row.debug_handle for row in own})

    @property
    def taps(self) -> tuple[Tap, ...]:
        """Those that the dump has stood in for, in the graph's order."""
        return tuple(tap for tap in self._possible.values() if tap in self._matches)

    def write(self, writer: TensorWriter, sample: int, logged: Logged) -> Sequence[DumpedTensor]:
        candidates = list(self._candidates.in_execution(logged))
        with self.model.read(REFERENCE) as reference:
            self._match(candidates, logged, reference, sample)
        for tap in self.taps:
            if (value := self._matches[tap].value(logged)) is not None:
                writer.write(to_row(_key(tap, sample), value, tap.scale, tap.zero_point))
        return candidates

    def _match(
        self, dumped: Iterable[DumpedTensor], logged: Logged, reference: TensorReader, sample: int
    ) -> None:
        """Matches the taps that are still open, as those in a branch not yet taken are."""
        ranked = []
        for candidate in dumped:
            for match, is_direct in self._options(candidate, logged):
                row, value = reference.get(_key(match.tap, sample)), match.real_value(logged)
                if row and value is not None and (right := from_row(row)).shape == value.shape:
                    # A later instruction of one operator has its result, however wrong that is.
                    order = candidate.place.instruction
                    ranked.append(((is_direct, order, measure(right, value).rank_db), match))
        used = {match.candidate.place for match in self._matches.values()}
        for _, match in sorted(ranked, key=lambda option: option[0], reverse=True):
            if match.tap not in self._matches and match.candidate.place not in used:
                self._matches[match.tap] = match
                used.add(match.candidate.place)

    def _options(self, candidate: DumpedTensor, logged: Logged) -> Iterator[tuple[Match, bool]]:
        readings = range(len(candidate.readings(logged)))
        for row in candidate.nodes:
            operator = self._operator_behind(row.node_id)
            if operator is None or operator.node_id in self._inner:
                continue
            index = candidate.output_index if operator is row else None
            is_direct = operator is row and len(candidate.nodes) == 1
            handle = operator.debug_handle
            while handle is not None:
                for node, tap in self._by_handle[handle]:
                    # An operator that was decomposed has its outputs at index 0 of several nodes.
                    if tap not in self._matches and index in (None, 0, tap.output_index):
                        yield from ((Match(tap, node, candidate, n), is_direct) for n in readings)
                handle = self._fused_into.get(handle)

    def _operator_behind(self, node_id: str) -> PlanRow | None:
        """Seen through getitems and through what passes inserted, such as a quantize."""
        row: PlanRow | None = self._rows[node_id]
        while row and not row.is_own:
            row = self._rows[row.inputs[0]] if row.inputs else None
        return row


def _key(tap: Tap, sample: int) -> TensorKey:
    return TensorKey("operator", sample, tap.debug_handle, tap.output_index)


def _fused_readers(operators: Sequence[HandleRow], present: set[int | None]) -> dict[int, int]:
    """For an operator whose only reader is missing from the plan, that reader."""
    readers: dict[int, list[int]] = defaultdict(list)
    for row in operators:
        for source in row.input_handles if row.dtype else ():
            readers[source].append(row.debug_handle)
    return {
        handle: its[0] for handle, its in readers.items() if len(its) == 1 and its[0] not in present
    }
