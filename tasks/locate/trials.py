"""Lowers and runs pieces of a cell's model, within a time budget."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opgap.artifacts.parquet import read_rows
from opgap.artifacts.progress import Progress
from opgap.artifacts.report import Stage, Trial
from opgap.artifacts.results import HANDLES
from opgap.artifacts.searches import CutOut, Part
from opgap.artifacts.tables import HandleRow
from opgap.tasks.context import StageFailed, attempt
from opgap.tasks.locate.search import OutOfTime
from opgap.tasks.stage import Work, run_stages

_MOST_SAMPLES = 16


@dataclass(frozen=True)
class Result:
    piece: CutOut | None
    """None if torch cannot export the piece, which then says nothing about the backend."""
    failure: StageFailed | None = None
    progress: Progress | None = None

    @property
    def is_gap(self) -> bool:
        return self.progress is not None and self.progress.verdict == "gap"


class Pieces:
    def __init__(self, work: Work, sample: int | None, until: Stage = "gap") -> None:
        """`sample` is one that fails, if that is known."""
        exported, handled = work.progress.export, work.progress.handles
        assert exported and handled  # noqa: PT018
        self._work, self._until = work, until
        self._exported, self._handled = exported, handled
        self._deadline = time.monotonic() + work.context.search_seconds
        self._results: dict[str, Result] = {}
        self._part = self._whole_part(sample)
        rows = read_rows(work.context.store.path(handled, HANDLES), HandleRow)
        self.operators = {row.debug_handle: row for row in rows}
        self.trials: list[Trial] = []
        self.is_out_of_time = False

    def units(self) -> list[int]:
        work, job = self._work, "opgap.tasks.locate.job:list_units"
        return work.context.run_job(work.title, job, list, self._exported, self._handled)

    def run(self, handles: Sequence[int], keeps_layouts: bool = True) -> Result:
        entry, part = self._describe(handles, keeps_layouts)
        if entry not in self._results:
            self.is_out_of_time = time.monotonic() > self._deadline
            if self.is_out_of_time:
                raise OutOfTime
            result = self._results[entry] = self._run(self.cut_out(handles, keeps_layouts))
            outcome = _outcome(result)
            self.trials.append(Trial(handles=part.handles, outcome=outcome))
            self._work.tell(
                f"trial {len(self.trials)}, {len(handles)} operator(s) alone: {outcome}"
            )
        return self._results[entry]

    @property
    def has_one_that_works(self) -> bool:
        return any(result.progress for result in self._results.values())

    def cut_out(self, handles: Sequence[int], keeps_layouts: bool = True) -> CutOut | None:
        work, job = self._work, "opgap.tasks.locate.job:cut_out"
        entry, part = self._describe(handles, keeps_layouts)
        arguments = f"{work.title} (piece)", job, CutOut, self._exported, self._handled, part
        return attempt(lambda: work.context.build_once(entry, *arguments)[0])[0]

    def _describe(self, handles: Sequence[int], keeps_layouts: bool) -> tuple[str, Part]:
        part = self._part.model_copy(
            update={"handles": tuple(handles), "keeps_layouts": keeps_layouts}
        )
        return self._work.entry("piece", self._handled.entry, part.model_dump()), part

    def _run(self, piece: CutOut | None) -> Result:
        if piece is None:
            return Result(None)
        start = Progress(export=piece.export, handles=piece.handles)
        trial = replace(self._work, progress=start, wants_taps=False, fixed_size=None, samples=None)
        try:
            return Result(piece, progress=run_stages(trial, self._until))
        except StageFailed as failure:
            if failure.is_environmental:
                raise
            return Result(piece, failure)

    def _whole_part(self, sample: int | None) -> Part:
        sizing, target = self._exported.sizing, self._work.cell.target
        samples, size = [sample or 0], None
        if sample is None and not sizing and self._until == "execute":
            # Any sample may be the one whose values the runtime refuses.
            samples = [*self._exported.samples_at(None)[:_MOST_SAMPLES]]
        if sizing and target.has_dynamic_shapes:
            # Export needs a size above 1, and stale state needs a large call on either side.
            counts = [math.prod(each.values()) for each in sizing.of_sample]
            largest = counts.index(max(counts))
            samples = [largest, counts.index(min(counts)) if sample is None else sample, largest]
        elif sizing:
            size = sizing.fixed[0] if sample is None else sizing.of_sample[sample]
        return Part(samples=tuple(samples), fixed_size=size, is_calibrated=target.is_quantized)


def _outcome(result: Result) -> str:
    if result.failure:
        return "fails"
    if result.progress is None:
        return "cannot be exported"
    return "is wrong" if result.is_gap else "works"
