"""What a job is given: a cell, and the results that the store has of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgap.artifacts.files import HANDLES, PARTS, PLAN, REFERENCE, TIMES, WEIGHTS_FILE
from opgap.artifacts.formats import Record
from opgap.artifacts.keys import file_digest
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.local import Store, Stored, StoredT
from opgap.artifacts.store.results import (
    Compared,
    Executed,
    Exported,
    Handled,
    Lowered,
    Partitioned,
)
from opgap.artifacts.tables.parquet import read_rows, write_rows
from opgap.artifacts.tables.placement import Placement, place_operators
from opgap.artifacts.tables.rows import HandleRow, PlanRow, TimeRow
from opgap.configs.metrics import Criteria
from opgap.configs.sweep import Cell
from opgap.configs.targets import Capture
from opgap.tasks.stages.failure import ResultT
from opgap.tasks.stages.kinds import Stock, kind_of


@dataclass(frozen=True)
class StoredCell:
    """Each result is only there for the stages after the one that makes it."""

    store: Store
    cell: Cell
    progress: Progress
    processes: int = 1
    """How many the job may fork itself into."""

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
    def sources(self) -> tuple[str, ...]:
        """The entries of its model and, if it has one, of its own lowering."""
        return tuple(it.entry for it in (self.handled, self.exported.own) if it)

    @property
    def limit_db(self) -> float:
        return self.cell.limit_db(self.exported.precision)

    @property
    def criteria(self) -> Criteria:
        return self.cell.criteria(self.exported.precision)

    @property
    def captures(self) -> tuple[Capture, ...]:
        """A dump is of one call, and is read by the release that lowered the program."""
        allowed = self.cell.target.captures
        return (
            ("taps",)
            if (self.exported.schedule or self.cell.runtime) and "taps" in allowed
            else allowed
        )

    @property
    def lowering(self) -> Stock:
        return kind_of(self.cell)(self.cell.target, self.exported)

    @property
    def weights_file(self) -> Path:
        """Of a target with the override `weights`."""
        override = _done(self.cell.target.weights)
        return override.file or self.store.path(Stored(entry=str(override.stored)), WEIGHTS_FILE)

    def operators(self) -> list[HandleRow]:
        return read_rows(self.store.path(self.handled, HANDLES), HandleRow)

    def plan_rows(self) -> list[PlanRow]:
        return read_rows(self.store.path(self.partitioned, PLAN), PlanRow)

    def placements(self) -> dict[int, Placement]:
        return place_operators(self.plan_rows(), self.operators())

    def model_file(self, name: str) -> Path:
        return self.store.path(self.handled if name in (REFERENCE, PARTS) else self.exported, name)

    def commit(
        self, draft: Path, kind: type[StoredT], entry: str, found: Record, **more: Any
    ) -> StoredT:
        """Stores what the engine found, and the files that it wrote."""
        return self.store.commit(draft, kind(entry=entry, **dict(found), **more))

    def commit_times(self, rows: Sequence[TimeRow]) -> Stored | None:
        if not rows:
            return None
        with self.store.draft() as draft:
            write_rows(draft / TIMES, TimeRow, rows)
            return self.store.commit(draft, Stored(entry=f"times/{file_digest(draft / TIMES)}"))


def _done(result: ResultT | None) -> ResultT:
    assert result is not None
    return result
