"""Where a sweep's tasks run: in threads on this machine, or on a Ray cluster."""

import contextlib
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from prefect import Task
from prefect.client.schemas.objects import RunInput, TaskRunResult
from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from opgap.artifacts.report.schema import STAGES, Stage
from opgap.configs.sweep import Sweep
from opgap.flows.scheduling.cluster import check_cluster, connect, require_ray
from opgap.tasks.stages.prefect_task import Sealed
from opgap.tasks.stages.work import Work
from opgap.tasks.workers.resources import default_worker_count


class Executor:
    """A Prefect task runner, and how many tasks to give it at once."""

    def __init__(self, runner: TaskRunner[Any], capacity: int, jobs_per_process: int) -> None:
        self._runner, self.capacity, self.jobs_per_process = runner, capacity, jobs_per_process
        self.is_local = isinstance(runner, ThreadPoolTaskRunner)

    def submit(
        self, task: Task[..., Any], work: Work, after: UUID | None, **more: Any
    ) -> PrefectFuture[Any]:
        # By id, which draws the edge in Prefect's graph also from one task runner to another.
        edges: dict[str, set[RunInput]] = {"work": {TaskRunResult(id=after)}} if after else {}
        given = {"work": Sealed(work), **more}
        with self._reserving(work.context.job_bytes):
            future: PrefectFuture[Any] = self._runner.submit(task, given, dependencies=edges)
        return future

    def _reserving(self, job_bytes: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


class _OnRay(Executor):
    def _reserving(self, job_bytes: int) -> contextlib.AbstractContextManager[object]:
        """No more than the largest node has, or the task would wait for ever."""
        from prefect_ray.context import remote_options

        nodes = (node["Resources"] for node in require_ray().nodes() if node["Alive"])
        most = max((it.get("memory", 0) for it in nodes if it.get("CPU")), default=0)
        options: contextlib.AbstractContextManager[object] = remote_options(
            memory=int(min(job_bytes, most))
        )
        return options


@contextlib.contextmanager
def open_executors(sweep: Sweep) -> Iterator[dict[Stage, Executor]]:
    """The executor for each stage."""
    workers = sweep.workers or default_worker_count()
    with contextlib.ExitStack() as stack:
        threads: TaskRunner[Any] = stack.enter_context(ThreadPoolTaskRunner(max_workers=workers))
        local = Executor(threads, workers, jobs_per_process=workers)
        others = (
            stack.enter_context(_ray_executor(sweep.ray, sweep.workers)) if sweep.ray else local
        )
        # Export stays where the model's code, weights, samples and hub credentials are. All that
        # the later stages need of them travels through the store.
        yield {stage: local if stage == "export" else others for stage in STAGES}


@contextlib.contextmanager
def _ray_executor(address: str, workers: int | None) -> Iterator[Executor]:
    ray = require_ray()
    from prefect_ray import RayTaskRunner

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            # Not by the task runner, which starts a cluster of its own when "auto" finds none.
            connect(address)
            stack.callback(ray.shutdown)
        check_cluster(ray.nodes())
        capacity = workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        # Ray gives each task one CPU.
        yield _OnRay(stack.enter_context(RayTaskRunner()), capacity, jobs_per_process=1)
