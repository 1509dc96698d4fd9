"""What a job is given: a cell, and the results that the store has of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgap.artifacts.files import HANDLES, PLAN, REFERENCE
from opgap.artifacts.formats import Record
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.local import Store, StoredT
from opgap.artifacts.store.results import (
    Compared,
    Executed,
    Exported,
    Handled,
    Lowered,
    Partitioned,
)
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.placement import Placement, place_operators
from opgap.artifacts.tables.rows import HandleRow, PlanRow
from opgap.configs.sweep import Cell
from opgap.tasks.stages.failure import ResultT


@dataclass(frozen=True)
class StoredCell:
    """Each result is only there for the stages after the one that makes it."""

    store: Store
    cell: Cell
    progress: Progress

    @property
    def exported(self) -> Exported:
        return _done(self.progress.export)

    @property
    def handled(self) -> Handled:
        return _done(self.progress.handles)

    @property
    def partitioned(self) -> Partitioned:
        return _done(self.progress.partition)

    @property
    def lowered(self) -> Lowered:
        return _done(self.progress.lower)

    @property
    def executed(self) -> Executed:
        return _done(self.progress.execute)

    @property
    def compared(self) -> Compared:
        return _done(self.progress.gap)

    @property
    def limit_db(self) -> float:
        return self.cell.limit_db(self.exported.is_quantized)

    def operators(self) -> list[HandleRow]:
        return read_rows(self.store.path(self.handled, HANDLES), HandleRow)

    def plan_rows(self) -> list[PlanRow]:
        return read_rows(self.store.path(self.partitioned, PLAN), PlanRow)

    def placements(self) -> dict[int, Placement]:
        return place_operators(self.plan_rows(), self.operators())

    def model_file(self, name: str) -> Path:
        return self.store.path(self.handled if name == REFERENCE else self.exported, name)

    def commit(
        self, draft: Path, kind: type[StoredT], entry: str, found: Record, **more: Any
    ) -> StoredT:
        """Stores what the engine found, and the files that it wrote."""
        return self.store.commit(draft, kind(entry=entry, **dict(found), **more))


def _done(result: ResultT | None) -> ResultT:
    assert result is not None
    return result
