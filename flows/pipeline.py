"""Chains the six tasks for every cell."""

import bisect
import functools
import queue
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

from prefect.futures import PrefectFuture

from opgap.artifacts.history.baselines import History
from opgap.artifacts.progress import Progress
from opgap.artifacts.reading import StoredRun
from opgap.artifacts.report import STAGES, Failure, Stage
from opgap.artifacts.runs import RunFolder
from opgap.flows.executors import Executor
from opgap.flows.observer import Observer
from opgap.flows.starting import Start
from opgap.tasks.context import RunContext, StageFailed
from opgap.tasks.execute.task import execute_task
from opgap.tasks.export.task import export_task
from opgap.tasks.gap.task import gap_task
from opgap.tasks.handles.task import handles_task
from opgap.tasks.lower.task import lower_task
from opgap.tasks.partition.task import partition_task
from opgap.tasks.stage import PER_MODEL_STAGES, Outcome, StageTask, Work
from opgap.tasks.workers.pool import POOL

TASKS: dict[Stage, StageTask] = {
    "export": export_task,
    "handles": handles_task,
    "partition": partition_task,
    "lower": lower_task,
    "execute": execute_task,
    "gap": gap_task,
}


@dataclass(eq=False)
class _Step:
    """One task run, for one cell or for all the cells of a model."""

    indices: list[int]
    work: Work
    executor: Executor
    upstream: UUID | None
    started: float = 0.0

    @functools.cached_property
    def priority(self) -> tuple[int, int, int]:
        """The cell that takes longest first; of two alike, the one that is nearer its end."""
        work = self.work
        exported, handled = work.progress.export, work.progress.handles
        # A lowering's time follows its nodes, and quantizing doubles them.
        nodes = handled.operators * (1 + work.cell.target.is_quantized) if handled else sys.maxsize
        weights = exported.weight_bytes if exported else sys.maxsize
        # The shipped program is on its way, and its worker's answer has to be collected.
        is_begun = work.stage == "lower" and work.lowers_next
        return -(sys.maxsize if is_begun else nodes), -weights, -STAGES.index(work.stage)


class Pipeline:
    """Submits a task only once the one before it has succeeded.

    Submitted up front, the tasks after a failure would stay pending in Prefect for ever.
    """

    def __init__(
        self,
        run: RunFolder,
        start: Start,
        executors: dict[Stage, Executor],
        observers: Sequence[Observer],
    ) -> None:
        self._run, self._forced, self._executors, self._observers = (
            run,
            start.forced,
            executors,
            observers,
        )
        self._cells = start.sweep.cells()
        self._progress = list(start.inherited) or [Progress()] * len(self._cells)
        self._context = RunContext.of(run, start.sweep)
        is_selective = start.sweep.taps == "failing"
        self._worse_below_db = History(StoredRun(run)).worse_below_db() if is_selective else {}
        self._ready: dict[Executor, list[_Step]] = defaultdict(list)
        self._running: Counter[Executor] = Counter()
        self._ended: queue.SimpleQueue[tuple[_Step, PrefectFuture[Any]]] = queue.SimpleQueue()
        self._outcomes: list[Outcome] = []
        """Kept, as Prefect knows a result by its address and would take a newer object for it."""
        self.submitted = 0
        self.concluded: list[UUID] = []
        """The task runs that reached a final state of their own. The others were cut off."""

    def run(self) -> None:
        self._plan(range(len(self._cells)), None)
        try:
            while self._submit_ready():
                self._collect(*self._ended.get())
        except BaseException:
            POOL.cancel(self._run.id)
            raise

    def _plan(self, indices: Iterable[int], upstream: UUID | None) -> None:
        sharing: dict[tuple[Stage, bool, object], list[int]] = defaultdict(list)
        for index in indices:
            cell, progress = self._cells[index], self._progress[index]
            if stage := progress.next_stage:
                # After a partial rerun, one model's cells may rest on different exports.
                model = cell.model.name, progress.export and progress.export.model_dump_json()
                sharer = model if stage in PER_MODEL_STAGES else index
                sharing[stage, cell.name in self._forced, sharer].append(index)
        for (stage, is_forced, _), shared in sharing.items():
            # A user's own rules are files on this machine, and a search in any stage needs them.
            has_own_rules = (
                stage not in PER_MODEL_STAGES and self._cells[shared[0]].target.rules.custom
            )
            executor = self._executors["export" if has_own_rules else stage]
            work = self._work(shared, stage, is_forced, executor)
            bisect.insort(
                self._ready[executor],
                _Step(shared, work, executor, upstream),
                key=lambda step: step.priority,
            )

    def _work(self, indices: list[int], stage: Stage, is_forced: bool, executor: Executor) -> Work:
        cells, progress = tuple(self._cells[i] for i in indices), self._progress[indices[0]]
        return Work(
            replace(self._context.sized_for(progress.export), workers=executor.jobs_per_process),
            stage,
            cells,
            progress,
            is_forced,
            lowers_next=executor.is_local,
            worse_below_db=self._worse_below_db.get(cells[0].name),
        )

    def _submit_ready(self) -> bool:
        """False once nothing is left to wait for."""
        for executor, ready in self._ready.items():
            while ready and self._running[executor] < executor.capacity:
                self._submit(ready.pop(0))
        return self._running.total() > 0

    def _submit(self, step: _Step) -> None:
        work, step.started = step.work, time.monotonic()
        for observer in self._observers:
            observer.stage_started(work.subject, work.cells, work.stage)
        future = step.executor.submit(TASKS[work.stage], work, step.upstream)
        self._running[step.executor] += 1
        self.submitted += 1
        future.add_done_callback(lambda done: self._ended.put((step, done)))

    def _collect(self, step: _Step, future: PrefectFuture[Any]) -> None:
        work = step.work
        self._running[step.executor] -= 1
        future.wait()
        if not future.state.is_crashed():
            self.concluded.append(future.task_run_id)
        outcome = future.result(raise_on_failure=False)
        if isinstance(outcome, Outcome):
            self._outcomes.append(outcome)
            # A copy: Prefect would draw an edge from this task to every later one that is given it.
            result = outcome.result.model_copy(deep=True)
            progress = work.progress.after(
                work.stage, outcome.status, result, outcome.seconds, outcome.peak_bytes
            )
        else:
            failure = _as_failure(work.stage, outcome)
            progress = work.progress.after(
                work.stage, "failed", failure, time.monotonic() - step.started
            )
            diagnosis = outcome.diagnosis if isinstance(outcome, StageFailed) else None
            progress = progress.model_copy(update={"diagnosis": diagnosis})
        for index in step.indices:
            self._progress[index] = progress
            self._run.save_progress(index, progress)
        for observer in self._observers:
            observer.stage_ended(work.subject, work.cells, work.stage, progress)
        self._plan(step.indices, future.task_run_id)


def _as_failure(stage: Stage, error: object) -> Failure:
    if isinstance(error, StageFailed):
        return Failure(stage=stage, message=error.message, log=error.log)
    return Failure(stage=stage, message=f"{type(error).__name__}: {error}")
