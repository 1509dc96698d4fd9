"""Chains the six tasks for every cell."""

import queue
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from prefect.futures import PrefectFuture

from opgap.artifacts.progress import Progress
from opgap.artifacts.report import STAGES, Failure, Stage, StageStatus
from opgap.configs.sweep import Cell
from opgap.flows.observer import Observer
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


@dataclass
class _Step:
    """One task run, for one cell or for all the cells of a model."""

    indices: list[int]
    work: Work
    upstream: PrefectFuture[Any] | None
    started: float = field(default=0.0)

    @property
    def priority(self) -> tuple[int, int, int]:
        """Exports first, as they reveal the sizes; then the largest model, which takes longest."""
        exported = self.work.progress.export
        stage = STAGES.index(self.work.stage)
        return min(stage, 1), -(exported.weight_bytes if exported else 0), -stage


class Pipeline:
    """Submits a task only once the one before it has succeeded.

    Submitted up front, the tasks after a failure would stay pending in Prefect for ever.
    """

    def __init__(self, context: RunContext, cells: list[Cell], observer: Observer) -> None:
        self._context, self._cells, self._observer = context, cells, observer
        self._progress = [context.run.progress(index) for index in range(len(cells))]
        self._ready: list[_Step] = []
        self._running: dict[UUID, tuple[_Step, PrefectFuture[Any]]] = {}
        self._ended: queue.SimpleQueue[UUID] = queue.SimpleQueue()
        self.task_count = 0

    def run(self) -> None:
        self._plan(list(range(len(self._cells))), None)
        try:
            while self._ready or self._running:
                self._ready.sort(key=lambda step: step.priority)
                while self._ready and len(self._running) < self._context.workers:
                    self._submit(self._ready.pop(0))
                self._collect(*self._running.pop(self._ended.get()))
        except BaseException:
            POOL.cancel(self._context.run.id)
            raise

    def _plan(self, indices: list[int], upstream: PrefectFuture[Any] | None) -> None:
        sharing: dict[tuple[Stage, str | int], list[int]] = defaultdict(list)
        for index in indices:
            if stage := self._progress[index].next_stage:
                sharer = self._cells[index].model.name if stage in PER_MODEL_STAGES else index
                sharing[stage, sharer].append(index)
        for (stage, _), shared in sharing.items():
            cells = tuple(self._cells[index] for index in shared)
            work = Work(self._context, stage, cells, self._progress[shared[0]])
            self._ready.append(_Step(shared, work, upstream))

    def _submit(self, step: _Step) -> None:
        work, step.started = step.work, time.monotonic()
        self._observer.stage_started(work.subject, work.cells, work.stage)
        # `wait_for` draws the edge in Prefect's graph.
        future = TASKS[work.stage].submit(work, wait_for=[step.upstream] if step.upstream else None)
        self.task_count += 1
        self._running[future.task_run_id] = step, future
        future.add_done_callback(lambda done: self._ended.put(done.task_run_id))

    def _collect(self, step: _Step, future: PrefectFuture[Any]) -> None:
        work = step.work
        try:
            outcome: Outcome = future.result()
        except Exception as error:
            progress = self._after_failure(step, error)
        else:
            status: StageStatus = "cached" if outcome.is_cached else "ran"
            progress = work.progress.after(work.stage, status, outcome.result, outcome.seconds)
        for index in step.indices:
            self._progress[index] = progress
            self._context.run.save_progress(index, progress)
        self._observer.stage_ended(work.subject, work.cells, work.stage, progress)
        self._plan(step.indices, future)

    def _after_failure(self, step: _Step, error: Exception) -> Progress:
        stage = step.work.stage
        if isinstance(error, StageFailed):
            failure = Failure(stage=stage, message=error.message, log=error.log)
        else:
            failure = Failure(stage=stage, message=f"{type(error).__name__}: {error}")
        return step.work.progress.after(stage, "failed", failure, time.monotonic() - step.started)
