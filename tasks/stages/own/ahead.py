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
from pathlib import Path
from typing import TYPE_CHECKING

from opgap.artifacts.formats import StoreError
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
        self._work = self._real.within(part=uuid.uuid4().hex)
        self._shipped = Future[Stored | None]()
        self._steps: RecordedSteps | None = None
        self._done: dict[Stage, Outcome] = {}
        self._own_entries: list[str] = []
        self.callback(self._clear)
        thread = self.enter_context(ThreadPoolExecutor(1))
        self.callback(self._stop)
        self._going = start_beside(thread, self._go_ahead)

    def keep(self, exported: Exported) -> None:
        """Waits for what was begun, and stores it under the names that the tasks will look for."""
        handled, store = self._work.progress.handles, self._real.context.store
        real = self._real.having(export=exported, handles=handled)
        with contextlib.suppress(_NoUse, OSError, StoreError):
            _, steps = self._wait_for(lambda it: True)
            # Without handles so far, it goes no further than those.
            if handled:
                _require(_is_as_made(real) and real.cell.target == self._work.cell.target)
                _require(
                    self._follows(steps) and not store.find(partition_entry(real), Partitioned)
                )
            self._shipped.set_result(exported.own)
            self._going.result()
            _require("partition" in self._done)
            real = real.having(partition=self._adopt("partition", partition_entry(real)))
            _require("lower" in self._done and self._steps == steps)
            self._adopt("lower", first_pass_entry(real))

    def _adopt(self, stage: Stage, entry: str) -> Stored:
        outcome, context = self._done[stage], self._real.context
        adopted: Stored = context.store.copy(outcome.result, entry)
        context.made_ahead[entry] = outcome.peak_bytes
        return adopted

    def _stop(self) -> None:
        self._work.context.end_jobs()
        if not self._shipped.done():
            self._shipped.set_exception(_NoUse())

    def _clear(self) -> None:
        # What is left is removed by `gc`.
        with contextlib.suppress(OSError):
            for entry in self._own_entries:
                self._real.context.store.remove(entry)

    def _go_ahead(self) -> None:
        handover = Handover()
        self._work = replace(self._work, handover=handover)
        with contextlib.suppress(_NoUse), contextlib.closing(handover):
            self._require_room()
            self._follow(lambda it: bool(it.partitioners or it.config))
            # Only now is the model's size known.
            self._require_room()
            # The script is busy on one of the cores.
            self._work = self._work.within(cell_count=self._work.context.cell_count + 1)
            handled = self._run("handles", resolve_handles)
            if not handled.is_cached:
                self._real.context.made_ahead[handled.result.entry] = handled.peak_bytes
            self._work = self._work.having(handles=handled.result)
            _require(_is_as_made(self._work) and not self._watching.has_ended)
            planned = self._run("partition", partial(partition, is_made=True))
            self._own_entries.append(planned.result.entry)
            self._work = self._work.having(partition=planned.result)
            # Only for XNNPACK. A vendor's compiler may work in a folder that the script has
            # named, where the script would then find the tapped program's files.
            _require(handover.takes_taps)
            self._follow(lambda it: bool(it.config))
            tapped = self._run("lower", partial(build_first_pass, shipped=self._shipped))
            self._own_entries.append(tapped.result.entry)

    def _require_room(self) -> None:
        _require(self._work.context.processes > 1 and not self._watching.has_ended)

    def _follow(self, is_enough: Callable[[RecordedSteps], bool]) -> None:
        """Takes the script's steps so far for its lowering."""
        folder, steps = self._wait_for(is_enough)
        _require(self._follows(steps) if self._steps else not self._watching.has_ended)
        exported = self._run(
            "export", lambda it: Outcome(it.run("so far", export_job.collect_steps, folder, steps))
        ).result
        self._own_entries.append(exported.own.entry)
        context = self._work.context.sized_for(exported)
        self._work = replace(self._work.having(export=exported), context=context)
        self._steps = steps

    def _follows(self, steps: RecordedSteps) -> bool:
        return bool(self._steps and self._steps.before_config == steps.before_config)

    def _wait_for(self, is_enough: Callable[[RecordedSteps], bool]) -> tuple[Path, RecordedSteps]:
        if found := self._watching.wait_for_steps(is_enough):
            return found
        raise _NoUse

    def _run(self, stage: Stage, function: Callable[[Work], Outcome]) -> Outcome:
        outcome = outcome_of(function, replace(self._work, stage=stage))
        if not (isinstance(outcome, Outcome) and isinstance(outcome.result, Stored)):
            raise _NoUse
        self._done[stage] = outcome
        return outcome


def _is_as_made(work: Work) -> bool:
    """opgap only has to repeat the steps, and does not build the shipped program."""
    own = work.stored.lowering.recorded
    return bool(own and own.has_program and work.stored.lowering.ships_as_made)


def _require(is_of_use: bool) -> None:
    if not is_of_use:
        raise _NoUse
