"""Wraps a stage or a search as a Prefect task."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import prefect
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import State, TaskRun
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists, PrefectHTTPStatusError
from prefect.states import Completed, Failed

from opgap.artifacts.store.results import NotRun
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.work import Work, outcome_of
from opgap.tasks.workers.messages import Blame

RETRY_DELAYS_SECONDS = [2.0, 6.0, 18.0]
_LEASE_SECONDS = 60.0
_MADE: dict[str, prefect.Task[..., Any]] = {}


class TaskInput:
    """No dataclass: Prefect would look into one, and link every task whose result shares a value.

    Its own `quote` would prevent that, but reaches a Ray worker as a plain tuple.
    """

    def __init__(self, task: Task, work: Work) -> None:
        self.task, self.work = task, work


def as_prefect_task(task: Task) -> prefect.Task[..., Any]:
    if task.name not in _MADE:
        _MADE[task.name] = prefect.Task(
            _run,
            name=task.name,
            description=inspect.getdoc(getattr(task.function, "func", task.function)),
            task_run_name=f"{{work.work.subject}} {task.name}",
            # The store is the cache. Prefect's would key on the arguments, not on content.
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_DELAYS_SECONDS),
            retry_delay_seconds=RETRY_DELAYS_SECONDS,
            retry_condition_fn=_is_transient,
        )
    return _MADE[task.name]


def in_prefect(context: RunContext) -> RunContext:
    return replace(context, logger=prefect.get_run_logger(), lease=_lease)


def _run(work: TaskInput) -> State[Any]:
    context = in_prefect(work.work.context)
    outcome = outcome_of(work.task.function, replace(work.work, context=context))
    if isinstance(outcome, StageFailed):
        # As a state: raised, Prefect would log a traceback that only shows opgap waiting.
        return Failed(message=outcome.message, data=outcome)
    if isinstance(outcome.result, NotRun):
        return Completed(name="NotRun", message=outcome.result.reason, data=outcome)
    return Completed(name="Cached" if outcome.is_cached else "Completed", data=outcome)


def _is_transient(task: prefect.Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    # Prefect wraps a failed state that a task returns in another.
    while isinstance(error, State):
        error = error.data
    return isinstance(error, StageFailed) and error.blame is Blame.CHANCE


@contextlib.contextmanager
def _lease(name: str) -> Iterator[None]:
    with (
        get_client(sync_client=True) as client,
        # Another run may create it at the same moment.
        contextlib.suppress(ObjectAlreadyExists, PrefectHTTPStatusError),
    ):
        client.upsert_global_concurrency_limit_by_name(name, 1)
    with concurrency(
        name, lease_duration=_LEASE_SECONDS, strict=True, raise_on_lease_renewal_failure=False
    ):
        yield
