"""Turns a stage's or a search's function into a Prefect task."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.states import Completed, Failed

from opgap.artifacts.report.schema import Stage
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.results import NotRun
from opgap.configs.errors import Unavailable
from opgap.tasks.stages.failure import StageFailed, as_stage_failure
from opgap.tasks.stages.work import Outcome, Work
from opgap.tasks.workers.messages import Blame

RETRY_DELAYS_SECONDS = [2.0, 6.0, 18.0]


@dataclass(frozen=True)
class CellTask:
    function: Callable[[Work], Outcome]
    stage: Stage | None
    """None for a search."""
    in_prefect: Task[..., Any]


class Sealed:
    """Prefect looks into a dataclass, and draws an edge to any task whose result shares a value.

    Its own `quote` would prevent that, but reaches a Ray worker as a plain tuple.
    """

    def __init__(self, work: Work) -> None:
        self.content = work


def stage_task(stage: Stage) -> Callable[[Callable[[Work], Outcome]], CellTask]:
    return lambda function: CellTask(function, stage, _in_prefect(stage, function))


def search_task(name: str, search: Callable[[Work], Progress]) -> CellTask:
    @functools.wraps(search)
    def function(work: Work) -> Outcome:
        return Outcome(search(work))

    return CellTask(function, None, _in_prefect(name, function))


def outcome_of(function: Callable[[Work], Outcome], work: Work) -> Outcome | StageFailed:
    start, context = time.monotonic(), replace(work.context, peaks=[])
    try:
        outcome = function(replace(work, context=context))
    except (StageFailed, Unavailable, OSError) as error:
        failure = as_stage_failure(error)
        return Outcome(NotRun(reason=failure.message)) if failure.blame is Blame.SET_UP else failure
    peak_bytes = max(context.peaks, default=0)
    return replace(outcome, seconds=time.monotonic() - start, peak_bytes=peak_bytes)


def _in_prefect(name: str, function: Callable[[Work], Outcome]) -> Task[..., Any]:
    @functools.wraps(function)
    def timed(work: Sealed) -> State[Any]:
        context = replace(work.content.context, logger=get_run_logger())
        outcome = outcome_of(function, replace(work.content, context=context))
        if isinstance(outcome, StageFailed):
            # As a state: raised, Prefect would log a traceback that only shows opgap waiting.
            return Failed(message=outcome.message, data=outcome)
        if isinstance(outcome.result, NotRun):
            return Completed(name="NotRun", message=outcome.result.reason, data=outcome)
        return Completed(name="Cached" if outcome.is_cached else "Completed", data=outcome)

    return Task(
        timed,
        name=name,
        task_run_name=f"{{work.content.subject}} {name}",
        # The store is the cache. Prefect's would key on the arguments, not on content.
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_may_pass,
    )


def _may_pass(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    # Prefect wraps a failed state that a task returns in another.
    while isinstance(error, State):
        error = error.data
    return isinstance(error, StageFailed) and error.blame is Blame.CHANCE
