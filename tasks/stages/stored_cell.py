"""What a job is given: a cell, and the results that the store has of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgap.artifacts.files import HANDLES, PARTS, PLAN, REFERENCE, TIMES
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
        """A dump is of one call, so taps are used where there are more."""
        allowed = self.cell.target.captures
        return ("taps",) if self.exported.schedule and "taps" in allowed else allowed

    @property
    def quantizes(self) -> bool:
        """Whether opgap has to. Nothing is quantized twice, and the user's own result is kept."""
        target, own = self.cell.target, self.exported.own
        if own:
            return own.has_quantizer and bool(target.overrides or not self.lowers_own_graph)
        return target.is_quantized and not self.exported.is_quantized

    @property
    def lowers_own_graph(self) -> bool:
        """To leave out the passes that made it, a fix starts from the model again, if it can."""
        target, own = self.cell.target, self.exported.own
        if not (own and own.has_graph):
            return False
        can_start_again = own.has_quantizer or not target.is_quantized
        return not (can_start_again and own.loose_passes in target.skip_passes)

    @property
    def ships_as_made(self) -> bool:
        """The user's own lowering has made the program, or has failed to."""
        own = self.exported.own
        return bool(own and (own.has_program or own.failure) and not self.cell.target.changes)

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
