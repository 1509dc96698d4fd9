"""Lowers and runs pieces of a cell's model, within a time budget."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from opgap.artifacts.files import GAPS
from opgap.artifacts.records import PieceSpec
from opgap.artifacts.report.schema import Cause, Culprit, Stage, Trial
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.results import Compared
from opgap.artifacts.store.searches import CutOut
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import GapRow, HandleRow
from opgap.configs.overrides import WEIGHTS
from opgap.tasks.devices.kernels import libraries_behind
from opgap.tasks.engine.blame.naming import culprit_of
from opgap.tasks.searches.deadline import Deadline, OutOfTime
from opgap.tasks.stages.driver import run_trial
from opgap.tasks.stages.failure import StageFailed, attempt
from opgap.tasks.stages.pool import InWorker, start_beside
from opgap.tasks.stages.work import Work

if TYPE_CHECKING:
    from opgap.tasks.searches.locate import job
else:
    job = InWorker("opgap.tasks.searches.locate.job")

_MOST_SAMPLES = 16
_SPARE_CALLS = 8


@dataclass(frozen=True)
class PieceResult:
    piece: CutOut | None
    """None if torch cannot export the piece, which then says nothing about the backend."""
    failure: StageFailed | None = None
    progress: Progress | None = None
    has_fault: bool = False
    """Without taps, its outputs miss the limit. With them, an error is more than rounding."""


class Pieces:
    def __init__(
        self,
        work: Work,
        sample: int | None,
        until: Stage = "gap",
        with_taps: bool = False,
        deadline: Deadline | None = None,
    ) -> None:
        """`sample` is one that fails, if that is known. Taps tell a fault from a low precision."""
        work = _with_its_own_weights(work.where_it_ran)
        self._with_taps, self._sample = with_taps, sample or 0
        self.work, self._until, self._exported = work, until, work.stored.exported
        self.deadline = deadline or Deadline(work.context.search_seconds)
        self._results: dict[str, PieceResult] = {}
        self._part = self._whole_part(sample)
        self.operators = {row.debug_handle: row for row in work.stored.operators()}
        self.trials: list[Trial] = []

    @functools.cached_property
    def kinds(self) -> dict[int, str]:
        return self.work.run("units", job.list_units)

    def units(self) -> list[int]:
        return [*self.kinds]

    def spanned_by(self, culprit: Culprit) -> list[int]:
        """A culprit leaves out the views between its operators."""
        between = range(min(culprit.handles), max(culprit.handles) + 1)
        return [
            handle
            for handle, row in self.operators.items()
            if handle in culprit.handles or (handle in between and _is_a_view(row))
        ]

    def run(self, handles: Sequence[int], keeps_layouts: bool = True) -> PieceResult:
        entry, part = self._describe(handles, keeps_layouts)
        if entry not in self._results:
            self.deadline.require_time()
            result = self._results[entry] = self._run(self.cut_out(handles, keeps_layouts))
            outcome = _outcome(result)
            self.trials.append(Trial(handles=part.handles, outcome=outcome))
            self.work.tell(f"trial {len(self.trials)}, {len(handles)} operator(s) alone: {outcome}")
        return self._results[entry]

    def run_together(self, each: Sequence[Sequence[int]]) -> list[PieceResult]:
        with ThreadPoolExecutor(len(each)) as threads:
            started = [start_beside(threads, self.run, handles) for handles in each]
        return [it.result() for it in started]

    @property
    def has_one_that_works(self) -> bool:
        return any(result.progress for result in self._results.values())

    def cut_out(self, handles: Sequence[int], keeps_layouts: bool = True) -> CutOut | None:
        entry, part = self._describe(handles, keeps_layouts)
        return attempt(
            lambda: self.work.build_once("piece", entry, CutOut, job.cut_out, part).result
        )[0]

    def culprit(self, handles: Sequence[int], cause: Cause, finding: str, advice: str) -> Culprit:
        """Of a piece that has failed."""
        work = self.work
        placements = work.stored.placements() if work.progress.lower else {}
        found = culprit_of(self.operators, handles, cause, finding, advice, self._sample)
        kernels = libraries_behind(work.cell.target, placements, handles)
        return found.model_copy(
            update={"is_cut_out": True, "fails_alone": True, "kernels": kernels}
        )

    def with_layout(self, culprit: Culprit, handles: Sequence[int]) -> Culprit:
        """Says so if the piece, which has failed, works on contiguous inputs."""
        piece = self.run(handles).piece
        given = piece.export.arguments if piece else ()
        is_odd = any(it.dim_order for it in given)
        try:
            is_tried = is_odd or any(it.channels_last for it in given)
            plain = self.run(handles, keeps_layouts=False) if is_tried else None
        except OutOfTime:
            plain = None
        if plain is None or plain.progress is None or plain.has_fault:
            return culprit
        what = "strides are those of a transposed tensor" if is_odd else "layout is channels_last"
        update = {
            "finding": f"{culprit.finding} Its input's {what}. With a contiguous input it works.",
            "advice": "Call .contiguous() on that input, for export and for every call.",
            "misreads_strides": is_odd,
        }
        return culprit.model_copy(update=update)

    def _describe(self, handles: Sequence[int], keeps_layouts: bool) -> tuple[str, PieceSpec]:
        part = self._part.model_copy(
            update={"handles": tuple(handles), "keeps_layouts": keeps_layouts}
        )
        return self.work.entry("piece", self.work.stored.sources, part.model_dump()), part

    def _run(self, piece: CutOut | None) -> PieceResult:
        if piece is None:
            return PieceResult(None)
        start = piece_progress(piece)
        trial = replace(
            self.work, progress=start, wants_taps=self._with_taps, fixed_size=None, samples=None
        )
        done = run_trial(trial, until=self._until)
        if done.failure:
            return PieceResult(piece, done.failure)
        return PieceResult(piece, None, done.progress, self._has_fault(done.progress.gap))

    def _has_fault(self, compared: Compared | None) -> bool:
        if compared is None or not self._with_taps:
            return compared is not None and compared.verdict == "gap"
        rows = read_rows(self.work.context.store.path(compared, GAPS), GapRow)
        is_noise = any(culprit.is_rounding for culprit in compared.culprits[:1])
        return any(row.beyond_rounding for row in rows) or (
            compared.verdict == "gap" and not is_noise
        )

    def _whole_part(self, sample: int | None) -> PieceSpec:
        sizing, target = self._exported.sizing, self.work.cell.backend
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
        compared = self.work.progress.gap
        known = (it.first_call for it in compared.culprits) if compared else ()
        failing = max([compared.first_failing_call(sample or 0), *known]) if compared else None
        return PieceSpec(
            samples=tuple(samples),
            fixed_size=size,
            is_calibrated=target.is_calibrated,
            only_first_calls=self._until == "lower",
            most_calls=None if failing is None else failing + _SPARE_CALLS,
        )


def _is_a_view(row: HandleRow) -> bool:
    return not (
        row.is_compute or row.writes or row.expression or "higher_order" in row.op
    ) and bool(row.dtype)


def _with_its_own_weights(work: Work) -> Work:
    """A cure's changes fit only the whole model."""
    (cell, *_), target = work.cells, work.cells[0].target
    others = tuple(it for it in target.overrides if it.use != WEIGHTS)
    plain = replace(cell, target=target.model_copy(update={"overrides": others}))
    return replace(work, cells=(plain,)) if target.weights else work


def piece_progress(piece: CutOut) -> Progress:
    return Progress(export=piece.export, handles=piece.handles)


def _outcome(result: PieceResult) -> str:
    if result.failure:
        return "fails"
    if result.progress is None:
        return "cannot be exported"
    return "is wrong" if result.has_fault else "works"
