"""From a bad cell to a folder that shows its fault: the smallest piece, its script, its report."""

import functools
import shutil
import signal
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from opgap.artifacts.report.schema import Culprit
from opgap.artifacts.runs.progress import report_cell
from opgap.artifacts.store.searches import CutOut, ScriptRun
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.errors import OpgapError
from opgap.tasks.searches.deadline import OutOfTime
from opgap.tasks.searches.locate.crashes import fails_alike, is_told_in
from opgap.tasks.searches.locate.pieces import Pieces, piece_progress
from opgap.tasks.searches.pieces.script import WRONG
from opgap.tasks.searches.repro.bug_report import write_bug_report
from opgap.tasks.searches.subsets import smallest_subset
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.versions import library_versions, vendor_versions
from opgap.tasks.stages.work import Work
from opgap.tasks.workers.messages import Blame

if TYPE_CHECKING:
    from opgap.tasks.searches.repro import job
else:
    job = InWorker("opgap.tasks.searches.repro.job")

_SEEDS = (0, 1, 2)


class NoRepro(OpgapError):
    """The fault cannot be written as a script."""


@dataclass(frozen=True)
class Repro:
    operators: list[HandleRow]
    ran: ScriptRun
    is_confirmed: bool
    python: str


def make_repro(work: Work, culprit: Culprit | None, folder: Path, is_private: bool) -> Repro:
    work = work.where_it_ran
    cell, error = report_cell(work.context.store, work.cell, work.progress), work.progress.error
    # Of a crash, the sample is only known where it comes with a size.
    sample = culprit.sample if culprit and (culprit.sizes or not error) else None
    pieces = Pieces(work, sample, "execute" if error else "gap")
    handles, piece, failure = _smallest_piece(
        pieces, culprit, StageFailed(error.message) if error else None
    )
    if len(piece.export.interfaces) > 1:
        names = " and ".join(piece.export.interfaces)
        raise NoRepro(f"This fault needs the methods {names} together, and a script has only one.")
    target, alone = work.cell.backend, replace(work, progress=piece_progress(piece))

    def shows(ran: ScriptRun) -> bool:
        return _shows(ran, failure) if error else WRONG in ran.output

    with tempfile.TemporaryDirectory() as scratch:
        for seed in _SEEDS if is_private else [None]:
            work.tell("running the script" + f" with random tensors, seed {seed}" * is_private)
            ran = alone.run("repro", job.write_and_run, Path(scratch), cell.limit_db, seed)
            tried_in = alone
            if work.cell.runtime and not shows(ran):
                # The script lowers and runs in one environment, and the fault may be in either.
                tried_in = alone.on_runtime
                ran = tried_in.run("repro", job.run_again, Path(scratch), ran)
            if is_confirmed := shows(ran):
                break
        if is_private and not is_confirmed:
            raise NoRepro(
                "The fault does not survive random weights and inputs, so nothing was written."
                " Without --random, the folder holds the model's own."
            )
        operators = [pieces.operators[handle] for handle in handles]
        toolchain = tried_in.toolchain
        versions = {**library_versions(toolchain), **vendor_versions(target, toolchain)}
        versions["Python"] = toolchain.python_version
        if cell.runtime_environment:
            versions["first found with a program of"] = str(cell.environment)
            versions["on the runtime of"] = str(cell.runtime_environment)
        placements = work.stored.placements() if work.progress.lower else {}
        facts = cell, target, operators, placements, ran, versions, is_confirmed, is_private
        write_bug_report(Path(scratch), *facts)
        folder.mkdir(parents=True, exist_ok=True)
        for file in filter(Path.is_file, Path(scratch).iterdir()):
            shutil.copy(file, folder)
    return Repro(operators, ran, is_confirmed, "python" if toolchain.is_own else toolchain.python)


def _smallest_piece(
    pieces: Pieces, culprit: Culprit | None, error: StageFailed | None
) -> tuple[list[int], CutOut, StageFailed | None]:
    units = pieces.units()
    own = [unit for unit in units if culprit and unit in culprit.handles]
    # A group's handles leave out the views between its operators.
    spanned = [unit for unit in units if own and own[0] <= unit <= own[-1]]
    handles, failure = own, error
    try:
        failure = (pieces.run(own).failure if own and error else None) or error
        fails: Callable[[Sequence[int]], bool] = functools.partial(_is_gap, pieces)
        if failure:
            fails = functools.partial(fails_alike, pieces, failure)
        start = next((it for it in (own, spanned, units) if it and fails(it)), None)
        if start and (found := smallest_subset(start, fails)):
            handles = found.items
    except OutOfTime:
        pass
    except StageFailed as lacking:
        # Only the cell's device can run it, so the script has the culprit as it is.
        if lacking.blame is not Blame.SET_UP:
            raise
    piece = pieces.cut_out(handles) if handles else None
    if piece is None:
        raise NoRepro(
            "No piece of the model shows this fault once it is cut out. It may rest on the"
            " model's arguments or outputs, or on the device."
        )
    return handles, piece, failure


def _is_gap(pieces: Pieces, handles: Sequence[int]) -> bool:
    return pieces.run(handles).has_fault


def _shows(ran: ScriptRun, failure: StageFailed | None) -> bool:
    if failure is None or ran.status == 0:
        return False
    died_alike = ran.status < 0 and signal.Signals(-ran.status).name in failure.message
    return died_alike or is_told_in(ran.output, failure)
