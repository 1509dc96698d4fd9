"""Where a cell fails on one release and passes on another, finds the step in which they differ."""

from dataclasses import replace

from packaging.version import Version

from opgap.artifacts.formats import StoreError
from opgap.artifacts.report.environments import Step
from opgap.configs.errors import Unavailable
from opgap.tasks.stages.execute.task import run_shipped
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.gap.task import outputs_pass
from opgap.tasks.stages.work import Work

_STEP_OF: dict[str, Step] = {
    "export": "export",
    "handles": "export",
    "partition": "lowering",
    "lower": "lowering",
}


def step_that_differs(failing: Work, passing: Work, is_at_hand: bool = True) -> Step | None:
    """`is_at_hand` says that the passing cell's environment still is as it was."""
    progress = failing.progress
    if step := _STEP_OF.get(progress.error.stage if progress.error else ""):
        return step
    if progress.gap and [it.cause for it in progress.gap.culprits[:1]] == ["export"]:
        return "export"
    if failing.cell.target.device or (is_at_hand and failing.cell.runtime):
        # They ran on one runtime. A device may have changed since an earlier run.
        return "lowering" if is_at_hand else None
    # ExecuTorch promises only that a program runs on a later runtime.
    older, newer = sorted((passing, failing), key=release_of)
    if newer is passing and not is_at_hand:
        return None
    # The trial sees only final outputs, and has to show the failure where that is known to be.
    if _passes(replace(failing, stage="execute")) is not False:
        return None
    cell = replace(older.cells[0], runtime=newer.cell.runtime or newer.cell.environment)
    passes = _passes(replace(older, cells=(cell,), stage="execute"))
    return None if passes is None else "lowering" if passes == (older is passing) else "runtime"


def release_of(work: Work) -> Version:
    environment = work.progress.environment
    return Version((environment and environment.executorch) or "0")


def _passes(work: Work) -> bool | None:
    """None if it could not be tried."""
    stored = work.stored
    work.tell("running its program again, to tell the lowering from the runtime")
    try:
        ran = run_shipped(work, stored.exported.samples_at(stored.partitioned.fixed_size))
        return outputs_pass(work, ran)
    except StageFailed as failure:
        return False if failure.is_the_programs else None
    except (Unavailable, StoreError):
        return None
