"""Takes every cell through its tasks, with as many at once as the executors have room for."""

import bisect
import contextlib
import functools
import queue
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opgap.artifacts.history.baselines import History
from opgap.artifacts.report.schema import STAGES
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.runs.reading import StoredRun
from opgap.configs.environments import Environment
from opgap.configs.sweep import script_target
from opgap.flows.cell import tasks_of
from opgap.flows.executor import Executor
from opgap.flows.observer import Observer
from opgap.flows.starting import Start
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.driver import Task, next_task
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.work import Outcome, Work
from opgap.tasks.workers.failures import blame_for
from opgap.tasks.workers.messages import Blame


@dataclass(eq=False)
class _TaskRun:
    """For one cell, or for all the cells of a model."""

    task: Task
    indices: list[int]
    work: Work
    executor: Executor
    upstream: Any
    """The future of the task before."""
    started: float = 0.0

    @property
    def has_worker(self) -> bool:
        """One that waits for it, and holds its memory meanwhile."""
        return bool(self.work.handover and self.work.handover.is_waiting)

    @functools.cached_property
    def claim(self) -> str:
        """Tasks with the same one run in turn. Empty for none."""
        work, model = self.work, self.work.cells[0].model
        # A script writes the same files in each environment.
        if model.is_script and work.stage == "export":
            return model.name
        # Targets that differ only in where they run share a lowering, which the second reuses.
        if self.task.stage in ("partition", "lower"):
            target = work.cell.target
            is_own = target.lowered_by and target.name
            return repr((model.name, target.environment, is_own, target.lowering_options()))
        return ""

    @functools.cached_property
    def priority(self) -> tuple[int, int, int]:
        """The cell that takes longest first; of two alike, the one that is nearer its end."""
        work = self.work
        exported, handled = work.progress.export, work.progress.handles
        # A lowering's time follows its nodes, and quantizing doubles them.
        nodes = handled.operators * (1 + work.cell.target.is_quantized) if handled else sys.maxsize
        weights = exported.weight_bytes if exported else sys.maxsize
        return -(sys.maxsize if self.has_worker else nodes), -weights, -STAGES.index(work.stage)


class Scheduler:
    """Submits a task only once the one before it has ended.

    Submitted up front, the tasks after a failure would stay pending in Prefect for ever.
    """

    def __init__(
        self,
        run: RunFolder,
        start: Start,
        here: Executor,
        anywhere: Executor,
        observers: Sequence[Observer],
    ) -> None:
        self._run, self._start, self._observers = run, start, observers
        self._here, self._anywhere = here, anywhere
        self._sweep, self._cells = start.sweep, start.sweep.cells()
        self._context = replace(RunContext.of(run, start.sweep), may_upgrade=not start.parent)
        is_selective = start.sweep.taps == "failing"
        self._floors = History(StoredRun(run)).worse_below_db() if is_selective else {}
        self._ready: dict[Executor, list[_TaskRun]] = defaultdict(list)
        self._running: Counter[Executor] = Counter()
        self._claims: set[str] = set()
        self._ended: queue.SimpleQueue[tuple[_TaskRun, Any]] = queue.SimpleQueue()

    def run(self) -> None:
        inherited, first = self._start.inherited or [Progress()] * len(self._cells), []
        for index, (cell, progress) in enumerate(zip(self._cells, inherited, strict=True)):
            if stage := progress.next_stage:
                is_forced = cell.name in self._start.forced
                work = Work(self._context, stage, (cell,), progress, is_forced=is_forced)
                first.append((index, work, next_task(work, tasks_of(cell))))
        self._plan(first, None)
        while self._submit_ready():
            self._collect(*self._next_ended())

    def _plan(self, due: Sequence[tuple[int, Work, Task | None]], upstream: Any) -> None:
        sharing: dict[object, _TaskRun] = {}
        for index, work, task in due:
            if task is None:
                continue
            work, export = replace(work, stage=task.stage or work.stage), work.progress.export
            is_shared = work.is_per_model
            # After a partial rerun, one model's cells may rest on different exports.
            model = (
                work.cell.model.name,
                work.cell.target.environment,
                work.stage,
                work.is_forced,
                export and export.model_dump_json(),
            )
            # A user's rules and device are at this machine, and a search in any stage needs them.
            is_tied: object = not is_shared and (
                work.cell.target.rules.custom or work.cell.target.device or work.cell.target.cpu
            )
            weights = work.cell.target.weights
            is_tied = is_tied or (weights and weights.file)
            # So are the environments.
            is_tied = is_tied or work.cell.runtime or work.cell.environment != Environment()
            # Export stays where the model's code, weights, samples and hub credentials are.
            executor = self._here if is_tied or work.stage == "export" else self._anywhere
            fresh = _TaskRun(task, [], work, executor, upstream)
            sharing.setdefault(model if is_shared else index, fresh).indices.append(index)
        for run in sharing.values():
            run.work = replace(
                run.work,
                context=run.work.context.sized_for(run.work.progress.export),
                cells=tuple(self._cells[index] for index in run.indices),
                handover=(run.work.handover or Handover()) if run.executor.is_local else None,
                worse_below_db=self._floors.get(run.work.cell.name),
            )
            bisect.insort(self._ready[run.executor], run, key=lambda it: it.priority)

    def _submit_ready(self) -> bool:
        """False once nothing is left to wait for."""
        for executor, ready in self._ready.items():
            while self._running[executor] < executor.capacity:
                free = (it for it in ready if it.claim not in self._claims)
                # Near the end, lowerings go first, so that the last one does not run alone.
                is_ending = len(ready) <= 2 * executor.capacity
                run = min(free, key=_earliness, default=None) if is_ending else next(free, None)
                if run is None:
                    break
                ready.remove(run)
                self._submit(run)
        return self._running.total() > 0

    def _submit(self, run: _TaskRun) -> None:
        work, run.started = run.work, time.monotonic()
        for observer in self._observers if run.task.stage else ():
            observer.stage_started(work.subject, work.cells, work.stage)
        future = run.executor.submit(run.task, work, run.upstream)
        self._running[run.executor] += 1
        self._claims.update(filter(None, [run.claim]))
        future.add_done_callback(lambda done: self._ended.put((run, done)))

    def _next_ended(self) -> tuple[_TaskRun, Any]:
        """Cancelling ends only the jobs on this machine, so it does not wait for the others."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._ended.get(timeout=1)
            self._context.require_going_on()

    def _collect(self, run: _TaskRun, future: Any) -> None:
        self._running[run.executor] -= 1
        self._claims.discard(run.claim)
        # Its jobs may have been ended from outside, and then what it says is no result.
        self._context.require_going_on()
        each = self._each_cell(run, run.executor.outcome(future))
        due = [(at, it, next_task(it, tasks_of(it.cell), run.task)) for at, it in each.items()]
        # A stage ends with its searches. If the run is killed in one, a rerun repeats both.
        if not any(task and task.stage is None for _, _, task in due):
            for index, own in each.items():
                self._run.save_progress(index, own.progress)
            shared = replace(each[run.indices[0]], cells=run.work.cells)
            for work in each.values() if shared.cell.model.is_script else [shared]:
                for observer in self._observers:
                    observer.stage_ended(run.work.subject, work.cells, work.stage, work.progress)
        self._plan(due, future)

    def _each_cell(self, run: _TaskRun, outcome: object) -> dict[int, Work]:
        if isinstance(outcome, Outcome) and outcome.programs:
            works = {index: _after(run, it) for index, it in self._each_program(run, outcome)}
        else:
            works = dict.fromkeys(run.indices, _after(run, outcome))
        # Cells that part ways cannot share a worker.
        own: Any = {"handover": None} if run.work.is_per_model else {}
        return {at: replace(it, cells=(self._cells[at],), **own) for at, it in works.items()}

    def _each_program(self, run: _TaskRun, outcome: Outcome) -> Iterator[tuple[int, object]]:
        """A program that the run did not know of becomes a cell."""
        model, results = run.work.cell.model, {}
        for number, result in enumerate(outcome.programs, 1):
            target = script_target(number, run.work.cell.target.environment)
            results[target.name] = (
                result if isinstance(result, StageFailed) else replace(outcome, result=result)
            )
            if all(cell.name != f"{model.name}/{target.name}" for cell in self._cells):
                self._sweep = self._sweep.with_target(model, target)
                self._run.amend(self._sweep, ())
                run.indices.append(len(self._cells))
                self._cells = self._sweep.cells()
        missing = StageFailed(f"This time the script made only {len(results)} program(s).")
        return ((i, results.get(self._cells[i].target.name, missing)) for i in run.indices)


def _earliness(run: _TaskRun) -> tuple[bool, int]:
    return not run.has_worker, STAGES.index(run.work.stage)


def _after(run: _TaskRun, outcome: object) -> Work:
    if isinstance(outcome, Outcome):
        return run.work.after(outcome)
    if not isinstance(outcome, StageFailed):
        is_own = isinstance(outcome, Exception) and blame_for(outcome) is Blame.OWN
        blame = Blame.OWN if is_own else Blame.MACHINE
        outcome = StageFailed(f"{type(outcome).__name__}: {outcome}", blame=blame)
    # A search that breaks down must not take the stage's own failure with it.
    work = run.work.after(run.work.failure or outcome)
    return replace(work, progress=work.progress.costing(work.stage, time.monotonic() - run.started))
