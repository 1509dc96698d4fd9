"""Stores a dump's tensors as a tapped program's would be."""

from collections.abc import Sequence
from pathlib import Path

import torch

from opgap.artifacts.parquet import read_rows
from opgap.artifacts.placement import place_operators
from opgap.artifacts.progress import Progress
from opgap.artifacts.results import HANDLES, PLAN, REFERENCE, Tap
from opgap.artifacts.store import Store
from opgap.artifacts.tables import HandleRow, PlanRow
from opgap.artifacts.tensors import TensorKey, TensorReader, TensorWriter
from opgap.tasks.dumps.etdump import Logged
from opgap.tasks.dumps.layout import DumpLayout
from opgap.tasks.dumps.matching import Matcher
from opgap.tasks.dumps.sightings import Sighting, Sightings
from opgap.tasks.graphs.fusions import NORMS_AND_CLAMPS, Fusions
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import load_program
from opgap.tasks.graphs.tensors import from_row, to_row
from opgap.tasks.lower.taps import choose_taps


class DumpCapture:
    def __init__(self, store: Store, progress: Progress, layout: DumpLayout) -> None:
        exported, handled, partitioned = progress.export, progress.handles, progress.partition
        assert exported and handled and partitioned  # noqa: PT018
        self.plan = read_rows(store.path(partitioned, PLAN), PlanRow)
        operators = read_rows(store.path(handled, HANDLES), HandleRow)
        program = Program(load_program(store, partitioned.program, exported))
        # A backend also dumps the tensor inside a fusion, though the next operator never read it.
        fusions = NORMS_AND_CLAMPS if layout.natives else Fusions()
        self._possible = choose_taps(program, place_operators(self.plan, operators), fusions)
        self._matcher = Matcher(self._possible, self.plan, operators)
        self._sightings = Sightings(self.plan, layout)
        self._reference: Path = store.path(handled, REFERENCE)

    @property
    def taps(self) -> tuple[Tap, ...]:
        """Those that the dump has stood in for, in the graph's order."""
        return tuple(tap for tap in self._possible.values() if tap in self._matcher.matches)

    def write(self, writer: TensorWriter, sample: int, logged: Logged) -> Sequence[Sighting]:
        sightings = list(self._sightings.in_execution(logged))
        with TensorReader(self._reference) as reader:

            def reference(tap: Tap) -> torch.Tensor | None:
                row = reader.get(_key(tap, sample))
                return None if row is None else from_row(row)

            self._matcher.extend(sightings, logged, reference)
        for tap in self.taps:
            if (value := self._matcher.matches[tap].value(logged)) is not None:
                writer.write(to_row(_key(tap, sample), value, tap.scale, tap.zero_point))
        return sightings


def _key(tap: Tap, sample: int) -> TensorKey:
    return TensorKey("operator", sample, tap.debug_handle, tap.output_index)
