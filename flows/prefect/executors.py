"""Where a sweep's tasks run: in threads on this machine, or on a Ray cluster."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any
from uuid import UUID

from prefect import get_run_logger
from prefect.client.schemas.objects import TaskRunResult
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from opgap.configs.sweep import Sweep
from opgap.flows.executor import Executor
from opgap.flows.prefect.cluster import check_cluster, connect, require_ray
from opgap.flows.prefect.recording import (
    crash_unfinished_task_runs,
    is_answering,
    is_deleted,
    wait_for_task_runs,
)
from opgap.flows.prefect.tasks import TaskInput, as_prefect_task, in_prefect
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.work import Work
from opgap.tasks.workers.resources import default_worker_count


class _InPrefect(Executor):
    def __init__(self, runner: TaskRunner[Any], capacity: int) -> None:
        self._runner, self.capacity, self.submitted = runner, capacity, 0
        self.concluded: list[UUID] = []
        """The task runs that reached a final state of their own. The others were cut off."""

    def submit(self, task: Task, work: Work, after: Any = None) -> Any:
        # By id, which draws the edge in Prefect's graph also from one task runner to another.
        edges: Any = {"work": {TaskRunResult(id=after.task_run_id)}} if after else {}
        self.submitted += 1
        given = {"work": TaskInput(task, work)}
        return self._runner.submit(as_prefect_task(task), given, dependencies=edges)

    def outcome(self, future: Any) -> object:
        future.wait()
        self.concluded += [future.task_run_id] * (not future.state.is_crashed())
        return future.result(raise_on_failure=False)

    def beside_tasks(self, context: RunContext) -> RunContext:
        return in_prefect(context)


class _OnRay(_InPrefect):
    is_local = False

    def submit(self, task: Task, work: Work, after: Any = None) -> Any:
        from prefect_ray.context import remote_options

        nodes = (node["Resources"] for node in require_ray().nodes() if node["Alive"])
        most = max((it.get("memory", 0) for it in nodes if it.get("CPU")), default=0)
        # Ray gives each task one CPU. For more memory than any node has, it would wait for ever.
        with remote_options(memory=int(min(work.context.job_bytes, most))):
            return super().submit(task, work.within(workers=1), after)


@contextlib.contextmanager
def open_executors(sweep: Sweep, flow_run_id: UUID) -> Iterator[tuple[Executor, Executor]]:
    """This machine's, and the one for tasks that may run anywhere."""
    workers = sweep.workers or default_worker_count()
    with contextlib.ExitStack() as stack:
        here = _InPrefect(stack.enter_context(ThreadPoolTaskRunner(max_workers=workers)), workers)
        anywhere = (
            stack.enter_context(_ray_executor(sweep.ray, sweep.workers)) if sweep.ray else here
        )
        stack.callback(_settle_task_runs, {here, anywhere}, flow_run_id)
        yield here, anywhere


def _settle_task_runs(executors: Collection[_InPrefect], flow_run_id: UUID) -> None:
    if not is_answering() or is_deleted(flow_run_id):
        return
    concluded = [it for executor in executors for it in executor.concluded]
    if not wait_for_task_runs(concluded):
        get_run_logger().warning("The server has not recorded the end of every task run.")
    elif sum(it.submitted for it in executors) > len(concluded):
        crash_unfinished_task_runs(flow_run_id, "The run was stopped, or lost the worker.")


@contextlib.contextmanager
def _ray_executor(address: str, workers: int | None) -> Iterator[_InPrefect]:
    ray = require_ray()
    from prefect_ray import RayTaskRunner

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            # Not by the task runner, which starts a cluster of its own when "auto" finds none.
            connect(address)
            stack.callback(ray.shutdown)
        check_cluster(ray.nodes())
        capacity = workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        yield _OnRay(stack.enter_context(RayTaskRunner()), capacity)
