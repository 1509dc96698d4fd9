"""Names the backend's pass behind each culprit, and checks the passes of a cell that cannot run."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from opgap.artifacts.report.schema import Culprit
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.searches import FaultyPass, PassesChecked
from opgap.configs.backend_target import BackendTarget
from opgap.configs.errors import Unavailable
from opgap.tasks.engine.blame.naming import culprit_of
from opgap.tasks.searches.locate.pieces import Pieces, piece_progress
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.failure import StageFailed, as_stage_failure
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.versions import backend_digest, runtime_versions
from opgap.tasks.stages.work import Work

if TYPE_CHECKING:
    from opgap.tasks.searches.passes import job
else:
    job = InWorker("opgap.tasks.searches.passes.job")


def has_passes_to_check(work: Work) -> bool:
    target, progress = work.cell.target, work.progress
    if not (isinstance(target, BackendTarget) and target.delegates and progress.handles):
        return False
    if work.stored.lowering.why_no_replay or (progress.partition and progress.partition.no_plan):
        return False
    if progress.not_run:
        return bool(
            target.passes_run_in_torch and progress.lower and work.stored.partitioned.partitions
        )
    return bool(work.context.search_seconds and any(map(_is_suspect, _culprits(progress))))


def _culprits(progress: Progress) -> tuple[Culprit, ...]:
    holder = progress.gap or (progress.diagnosis and progress.diagnosis.search)
    return holder.culprits if holder else ()


def _is_suspect(culprit: Culprit) -> bool:
    return (culprit.blames_a_kernel or culprit.cause == "crash") and not culprit.pass_name


def check_passes(work: Work) -> Progress:
    """Runs the graph after each of the backend's own passes in PyTorch, or leaves passes out."""
    try:
        return _with_wrong_pass(work) if work.progress.not_run else _with_passes_named(work)
    except (StageFailed, Unavailable, OSError) as error:
        # The verdict stands without it.
        return work.having(why_no_passes=as_stage_failure(error).summary).progress


def _with_wrong_pass(work: Work) -> Progress:
    if not (found := _in_whole_model(work)):
        return work.progress
    operators = {row.debug_handle: row for row in work.stored.operators()}
    advice = f"Report {found.name}, and keep what it changes on the CPU."
    culprit = culprit_of(operators, found.handles, "backend", found.evidence, advice, 0)
    named = culprit.model_copy(update={"pass_name": found.name, "is_cut_out": True})
    return work.having(wrong_pass=named).progress


def _with_passes_named(work: Work) -> Progress:
    progress, whole = work.progress, functools.cache(functools.partial(_in_whole_model, work))
    pieces_for = functools.cache(functools.partial(Pieces, work))
    by_kind: dict[object, FaultyPass | None] = {}

    def named(culprit: Culprit) -> Culprit:
        if not _is_suspect(culprit):
            return culprit
        if culprit.fails_alone:
            pieces = pieces_for(culprit.sample)
            # A model repeats its layers, and their faults.
            kind = tuple(pieces.kinds.get(it) for it in culprit.handles)
            if kind not in by_kind and pieces.deadline.has_time:
                by_kind[kind] = _in_piece(work, pieces, culprit)
            found = by_kind.get(kind)
        else:
            found = whole() if progress.gap and work.cell.backend.passes_run_in_torch else None
            found = found if found and {*found.handles} & {*culprit.handles} else None
        if found is None:
            return culprit
        finding = f"{culprit.finding} {found.evidence}"
        return culprit.model_copy(update={"pass_name": found.name, "finding": finding})

    update = {"culprits": tuple(map(named, _culprits(progress)))}
    if progress.gap:
        return work.having(gap=progress.gap.model_copy(update=update)).progress
    assert progress.diagnosis and progress.diagnosis.search  # noqa: PT018
    search = progress.diagnosis.search.model_copy(update=update)
    return work.having(diagnosis=progress.diagnosis.model_copy(update={"search": search})).progress


def _in_whole_model(work: Work) -> FaultyPass | None:
    entry = _entry(work, work.stored.partitioned.entry)
    return work.build_once("passes", entry, PassesChecked, job.in_whole_model).result.faulty


def _in_piece(work: Work, pieces: Pieces, culprit: Culprit) -> FaultyPass | None:
    piece, target = pieces.cut_out(pieces.spanned_by(culprit)), work.where_it_ran.cell.target
    if piece is None or len(piece.export.interfaces) > 1:
        return None
    alone = replace(pieces.work, progress=piece_progress(piece))
    may_run, entry = not (target.device or target.cpu or target.runs_in), _entry(work, piece.entry)
    return alone.build_once("passes", entry, PassesChecked, job.in_piece, may_run).result.faulty


def _entry(work: Work, subject: str) -> str:
    target = work.cell.backend
    setting = backend_digest(target, work.toolchain), runtime_versions(target), work.stored.limit_db
    return work.entry("passes", subject, work.stored.sources, setting)


PASSES = Task("passes", check_passes, has_passes_to_check)
