"""Begins the stages after a script while that still lowers, on a core that it leaves free.

They follow the steps that its first program has taken so far. Their results count only if it ends
with those steps. Otherwise, or if one fails, the stage's own task finds nothing and does the work.
"""

import contextlib
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from opgap.artifacts.report.schema import Stage
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Exported, Partitioned
from opgap.tasks.engine.capture.journal import RecordedSteps
from opgap.tasks.stages.handles.task import resolve_handles
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.lower.task import build_first_pass, first_pass_entry
from opgap.tasks.stages.own.watching import Watching
from opgap.tasks.stages.partition.task import partition, partition_entry
from opgap.tasks.stages.pool import InWorker, start_beside
from opgap.tasks.stages.work import Outcome, Work, outcome_of

if TYPE_CHECKING:
    from opgap.tasks.stages.own import export_job
else:
    export_job = InWorker("opgap.tasks.stages.own.export_job")


class _NoUse(Exception):
    """Nothing is gained by going on."""


class Ahead(contextlib.ExitStack):
    """Closing it ends its jobs, and throws away what it has not been told to `keep`."""

    def __init__(self, work: Work, watching: Watching) -> None:
        super().__init__()
        self._real, self._watching = replace(work, cells=work.cells[:1]), watching
        self._work = replace(self._real.within(part=uuid.uuid4().hex), handover=Handover())
        self._shipped = Future[Stored | None]()
        self._steps: RecordedSteps | None = None
        self._done: dict[Stage, Outcome] = {}
        self._clearing = self.enter_context(contextlib.ExitStack())
        thread = self.enter_context(ThreadPoolExecutor(1))
        self.callback(self._stop)
        self._going = start_beside(thread, self._go_ahead)

    def keep(self, exported: Exported) -> None:
        """Waits for what was begun, and stores it under the names that the tasks will look for."""
        real = self._real.having(export=exported, handles=self._work.progress.handles)
        store = real.context.store
        if not _is_as_made(real):
            return
        if real.progress.handles and store.find(partition_entry(real), Partitioned):
            return
        self._shipped.set_result(exported.own)
        self._going.result()
        _, steps = self._watching.wait_for_steps(lambda it: True) or (None, None)
        real, planned = (
            real.having(handles=self._work.progress.handles),
            self._done.get("partition"),
        )
        is_alike = steps and self._steps in (steps, steps.before_config)
        if not (planned and is_alike and real.cell.target == self._work.cell.target):
            return
        partitioned = store.copy(planned.result, partition_entry(real))
        real.context.made_ahead[partitioned.entry] = replace(planned, result=partitioned)
        if tapped := self._done.get("lower"):
            store.copy(tapped.result, first_pass_entry(real.having(partition=partitioned)))

    def _stop(self) -> None:
        self._work.context.end_jobs()
        if not self._shipped.done():
            self._shipped.set_result(None)

    def _go_ahead(self) -> None:
        assert self._work.handover is not None
        with contextlib.suppress(_NoUse), contextlib.closing(self._work.handover):
            _require(self._work.context.processes > 1)
            self._follow(lambda it: bool(it.partitioners or it.config))
            # A large model leaves the memory to its script.
            _require(self._work.context.processes > 1)
            # The script is busy on one of the cores.
            self._work = self._work.within(cell_count=self._work.context.cell_count + 1)
            handled = self._run("handles", resolve_handles)
            self._real.context.made_ahead[handled.result.entry] = handled
            self._work = self._work.having(handles=handled.result)
            _require(_is_as_made(self._work))
            # The same steps may name code that has changed since, so no other run may reuse these.
            self._work = replace(self._work, is_forced=True)
            planned = self._run_for_now("partition", partial(partition, is_made=True))
            self._work = self._work.having(partition=planned.result)
            _require("taps" in self._work.cell.target.captures and not self._work.is_deferring_taps)
            self._follow(lambda it: bool(it.config))
            self._run_for_now("lower", partial(build_first_pass, shipped=self._shipped))

    def _follow(self, is_enough: Callable[[RecordedSteps], bool]) -> None:
        """Takes the script's steps so far for its lowering."""
        folder, steps = self._watching.wait_for_steps(is_enough) or (None, None)
        if not (folder and steps):
            raise _NoUse
        if self._steps:
            _require(steps.before_config == self._steps.before_config)
        else:
            _require(not self._watching.has_ended)
        exported = self._run(
            "export", lambda it: Outcome(it.run("so far", export_job.collect_steps, folder, steps))
        ).result
        context = self._work.context.sized_for(exported)
        self._clearing.callback(context.store.remove, exported.own.entry)
        self._work, self._steps = (
            replace(self._work.having(export=exported), context=context),
            steps,
        )

    def _run_for_now(self, stage: Stage, function: Callable[[Work], Outcome]) -> Outcome:
        outcome = self._done[stage] = self._run(stage, function)
        self._clearing.callback(self._work.context.store.remove, outcome.result.entry)
        return outcome

    def _run(self, stage: Stage, function: Callable[[Work], Outcome]) -> Outcome:
        outcome = outcome_of(function, replace(self._work, stage=stage))
        if isinstance(outcome, Outcome) and isinstance(outcome.result, Stored):
            return outcome
        raise _NoUse


def _is_as_made(work: Work) -> bool:
    """opgap only has to repeat the steps, and does not build the shipped program."""
    own = work.stored.lowering.recorded
    return bool(own and own.has_program and work.stored.lowering.ships_as_made)


def _require(is_of_use: bool) -> None:
    if not is_of_use:
        raise _NoUse
