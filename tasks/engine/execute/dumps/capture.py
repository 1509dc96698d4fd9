"""Stores a dump's tensors as a tapped program's would be."""

from collections.abc import Sequence

import torch

from opgap.artifacts.files import REFERENCE
from opgap.artifacts.records import Tap
from opgap.artifacts.tables.placement import place_operators
from opgap.artifacts.tables.rows import HandleRow, PlanRow
from opgap.artifacts.tables.tensors import TensorKey, TensorWriter
from opgap.tasks.engine.execute.dumps.candidates import Candidates, DumpedTensor
from opgap.tasks.engine.execute.dumps.etdump import Logged
from opgap.tasks.engine.execute.dumps.layout import DumpLayout
from opgap.tasks.engine.execute.dumps.matching import Matcher
from opgap.tasks.engine.lower.taps import choose_taps
from opgap.tasks.graphs.fusions import NORMS_AND_CLAMPS, Fusions
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import from_row, to_row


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
        # A backend also dumps the tensor inside a fusion, though the next operator never read it.
        fusions = NORMS_AND_CLAMPS if layout.natives else Fusions()
        self._possible = choose_taps(program, place_operators(self.plan, operators), fusions)
        self._matcher = Matcher(self._possible, self.plan, operators)
        self._candidates = Candidates(self.plan, layout)

    @property
    def taps(self) -> tuple[Tap, ...]:
        """Those that the dump has stood in for, in the graph's order."""
        return tuple(tap for tap in self._possible.values() if tap in self._matcher.matches)

    def write(self, writer: TensorWriter, sample: int, logged: Logged) -> Sequence[DumpedTensor]:
        candidates = list(self._candidates.in_execution(logged))
        with self.model.read(REFERENCE) as reader:

            def reference(tap: Tap) -> torch.Tensor | None:
                row = reader.get(_key(tap, sample))
                return None if row is None else from_row(row)

            self._matcher.extend(candidates, logged, reference)
        for tap in self.taps:
            if (value := self._matcher.matches[tap].value(logged)) is not None:
                writer.write(to_row(_key(tap, sample), value, tap.scale, tap.zero_point))
        return candidates


def _key(tap: Tap, sample: int) -> TensorKey:
    return TensorKey("operator", sample, tap.debug_handle, tap.output_index)
