"""Failures that no piece of the model shows, and whose operators can be found in another way."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opgap.artifacts.report.schema import Culprit, SizeReport
from opgap.tasks.engine.blame.naming import culprit_of
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.work import Work

if TYPE_CHECKING:
    from opgap.tasks.searches.locate import known_job as job
else:
    job = InWorker("opgap.tasks.searches.locate.known_job")

_WITH_GRADIENTS = re.compile(r"leaf Variable that requires grad.*?args = \(%b_(\w+)", re.DOTALL)


def writes_with_gradients(work: Work, failure: StageFailed) -> tuple[Culprit, ...]:
    if not (found := _WITH_GRADIENTS.search(failure.message)):
        return ()
    rows = work.stored.operators()
    writes = [it for it in rows if it.writes and it.writes.replace(".", "_").lower() == found[1]]
    what = "It writes a value that depends on trainable weights to the buffer '{}'."
    advice = "Call model.requires_grad_(False) before export."
    return tuple(
        _culprit(work, it.debug_handle, what.format(it.writes), advice) for it in writes[:1]
    )


def fixing_a_size(work: Work, sizes: Sequence[SizeReport]) -> tuple[Culprit, ...]:
    """The lowering may have taken the traced size for the only one."""
    is_at_some = {"error"} < {it.verdict for it in sizes}
    if not is_at_some or work.stored.lowering.why_no_replay:
        return ()
    handle, is_by_the_check = work.run("sizes", job.first_to_fix_a_size)
    if handle is None:
        return ()
    who, advice = "A pass", "Write it with other operators, or export it at fixed sizes."
    if is_by_the_check:
        who = "ExecuTorch's check of the edge program"
        advice = "Lower with EdgeCompileConfig(_check_ir_validity=False)."
    return (_culprit(work, handle, f"{who} fixes a dynamic size at this operator.", advice),)


def _culprit(work: Work, handle: int, what: str, advice: str) -> Culprit:
    operators = {row.debug_handle: row for row in work.stored.operators()}
    return culprit_of(operators, [handle], "crash", what, advice, 0, is_cut_out=True)
