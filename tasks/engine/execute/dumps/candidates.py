"""Says which nodes of the plan each logged tensor can be the value of."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from opgap.artifacts.tables.rows import PlanRow
from opgap.configs.backends import delegate_target
from opgap.tasks.engine.execute.dumps.etdump import Logged, Place
from opgap.tasks.engine.execute.dumps.layout import DumpLayout
from opgap.tasks.graphs.encoding import Encoding, NativeTensor


@dataclass(frozen=True)
class DumpedTensor:
    place: Place
    nodes: tuple[PlanRow, ...]
    """One, unless the dump does not tell them apart, as with a delegate's outputs."""
    output_index: int | None
    axis_order: Sequence[int] | None = ()
    encoding: Encoding | None = None

    def readings(self, logged: Logged) -> list[torch.Tensor]:
        """In logical order. If the layout is not known, in each that a backend uses."""
        tensor = logged.tensors[self.place]
        if self.axis_order is None:
            return [tensor, tensor.movedim(-1, 1)] if tensor.dim() > 2 else [tensor]
        if len(self.axis_order) != tensor.dim():
            return [tensor]
        return [tensor.permute([list(self.axis_order).index(axis) for axis in range(tensor.dim())])]

    def real(self, reading: torch.Tensor) -> torch.Tensor:
        if self.encoding and not reading.is_floating_point():
            return self.encoding.dequantize(reading)
        return reading


class Candidates:
    def __init__(self, plan: Sequence[PlanRow], layout: DumpLayout) -> None:
        self._layout = layout
        self._by_et_handle: dict[int | None, list[PlanRow]] = defaultdict(list)
        self._natives: dict[str, list[NativeTensor]] = defaultdict(list)
        for row in plan:
            self._by_et_handle[row.et_debug_handle].append(row)
        for native in layout.natives:
            self._natives[native.name].append(native)
        readers: dict[str, set[int | None]] = defaultdict(set)
        for row in plan:
            for source in row.inputs:
                readers[source].add(row.partition)
        self._exits = {row.node_id for row in plan if readers[row.node_id] != {row.partition}}

    def in_execution(self, logged: Logged) -> Iterator[DumpedTensor]:
        counts = Counter(place.instruction for place in logged.tensors if place.name is None)
        for place in logged.tensors:
            instruction = self._layout.instructions.get(place.instruction)
            if instruction is None:
                continue
            handles = dict.fromkeys(instruction.et_debug_handles)
            rows = [row for handle in handles for row in self._by_et_handle[handle]]
            if place.name is not None:
                yield from self._inside_delegate(place, rows, instruction.backend)
            elif instruction.backend is None:
                operators = [row for row in rows if row.op != "getitem"]
                index = place.position if counts[place.instruction] > 1 else None
                yield DumpedTensor(place, tuple(operators[-1:]), index)
            elif place.position >= counts[place.instruction] - instruction.outputs:
                exits = tuple(row for row in rows if row.node_id in self._exits)
                yield DumpedTensor(place, exits, None)

    def _inside_delegate(
        self, place: Place, rows: list[PlanRow], delegate_id: str | None
    ) -> Iterator[DumpedTensor]:
        operators = {row.et_debug_handle: row for row in rows if row.op != "getitem"}
        for native in self._natives.get(str(place.name), ()):
            if row := operators.get(native.et_debug_handle):
                yield DumpedTensor(
                    place, (row,), native.output_index, native.axis_order, native.encoding
                )
        target = None if place.name in self._natives else delegate_target(delegate_id)
        if target and (named := re.fullmatch(target.dumped_names, str(place.name))):
            yield from (
                DumpedTensor(place, (row,), int(named[2]), None)
                for row in operators.values()
                if row.node_id == named[1]
            )
