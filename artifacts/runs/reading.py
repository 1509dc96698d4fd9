"""Reads a stored run's cells, tables and tensors, with errors that say what is there instead."""

from typing import Any

from opgap.artifacts.files import PICTURES
from opgap.artifacts.records import Pictures
from opgap.artifacts.report.costs import Costs
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import cell_files
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import GapRow, HandleRow, NodeRow, PlanRow, TimeRow
from opgap.artifacts.tables.state import whole
from opgap.artifacts.tables.tensors import TensorReader, TensorRow, read_tensor
from opgap.configs.errors import NotFoundError, suggest

SIDES = ("device", "reference")


class StoredRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.report = folder.report()
        self._indices = {cell.name.lower(): i for i, cell in enumerate(self.report.cells)}

    def cell(self, name: str) -> CellReport:
        return self.report.cells[self.index_of(name)]

    def file(self, name: str, field: str) -> Any:
        """One of the cell's `files`, for pyarrow to read."""
        files = cell_files(self.folder.progress(self.index_of(name)))
        if field not in files:
            cell = self.cell(name)
            stopped = f"failed at {cell.error.stage}" if cell.error else "did not finish"
            stopped = "could only be seen from outside" if cell.files.gaps else stopped
            raise NotFoundError(f"{cell.name} has no {field} file, because it {stopped}.")
        return self.folder.store.source(*files[field])

    def gap_rows(self, name: str) -> list[GapRow]:
        return read_rows(self.file(name, "gaps"), GapRow)

    def operator_rows(self, name: str) -> list[GapRow]:
        """The gap table; or, for a cell that stopped before it had one, its bare operators."""
        if self.cell(name).files.gaps:
            return self.gap_rows(name)
        return [*map(GapRow.blank, self.handle_rows(name))]

    def handle_rows(self, name: str) -> list[HandleRow]:
        return read_rows(self.file(name, "handles"), HandleRow)

    def plan_rows(self, name: str) -> list[PlanRow]:
        return read_rows(self.file(name, "plan"), PlanRow)

    def time_rows(self, name: str) -> list[TimeRow]:
        return read_rows(self.file(name, "times"), TimeRow) if self.cell(name).files.times else []

    def costs(self, name: str) -> Costs:
        cell = self.cell(name)
        plan = self.plan_rows(name) if cell.files.plan else []
        rows = self.operator_rows(name), self.time_rows(name)
        return Costs.of(plan, *rows, cell.program_bytes, cell.latency_ms)

    def node_rows(self, name: str) -> list[NodeRow]:
        return read_rows(self.file(name, "nodes"), NodeRow) if self.cell(name).files.nodes else []

    def pictures(self, name: str) -> Pictures:
        compared = self.folder.progress(self.index_of(name)).gap
        content = self.folder.store.read_file(compared, PICTURES) if compared else None
        found = Pictures.model_validate_json(content) if content else Pictures()
        # A search may have replaced the culprits.
        are_stale = compared and not compared.has_pictures
        return found.model_copy(update={"by_culprit": ()}) if are_stale else found

    def tensor(
        self, name: str, handle: int, side: str, sample: int, output_index: int, call: int = 0
    ) -> TensorRow:
        if side not in SIDES:
            raise NotFoundError(f"There is no side '{side}'. {suggest(side, SIDES)}")
        key = handle, sample, output_index, call
        row = read_tensor(self.file(name, side), *key)
        if row is None and side == "reference" and self.cell(name).files.later_reference:
            row = read_tensor(self.file(name, "later_reference"), *key)
        if row is None:
            why = self._why_missing(name, *key)
            raise NotFoundError(
                f"{self.cell(name).name} has no {side} tensor for handle {handle}: {why}."
            )
        return row if row.changed_axis is None else self._whole_state(name, side, row)

    def _whole_state(self, name: str, side: str, last: TensorRow) -> TensorRow:
        state = None
        with TensorReader(self.file(name, side)) as reader:
            for row in reader.state(last.sample):
                if row.node_id == last.node_id and row.call <= last.call:
                    state = whole(row, state)
        return state or last

    def index_of(self, name: str) -> int:
        if name.lower() not in self._indices:
            hint = suggest(name, (cell.name for cell in self.report.cells))
            raise NotFoundError(f"Run {self.folder.id} has no cell '{name}'. {hint}")
        return self._indices[name.lower()]

    def _why_missing(
        self, name: str, handle: int, sample: int, output_index: int, call: int
    ) -> str:
        inputs = self.cell(name).inputs
        if inputs and not 0 <= sample < inputs.samples:
            return f"its samples are 0 to {inputs.samples - 1}"
        table = self.gap_rows(name)
        rows = [row for row in table if row.debug_handle == handle]
        if not rows:
            return f"its handles are 1 to {max((row.debug_handle for row in table), default=0)}"
        if rows[0].status == "fused":
            return f"it is part of a group, whose tensor has handle {rows[0].group_handle}"
        if all(row.output_index != output_index for row in rows):
            return f"its outputs are {', '.join(str(row.output_index) for row in rows)}"
        methods = [it.method for it in self.cell(name).calls if it.sample == sample]
        if methods and not 0 <= call < len(methods):
            return f"this sample's calls are 0 to {len(methods) - 1}"
        if methods and methods[call] != rows[0].method:
            return f"it is in {rows[0].method}, and call {call} is one of {methods[call]}"
        if len(methods) > 1 and not rows[0].reason:
            return f"call {call} was not tapped. Its worst figures are from call {rows[0].call}"
        return rows[0].reason or "this sample does not take its branch"
