"""Turns a stage's function into a Prefect task."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Completed

from opgap.artifacts.formats import Record
from opgap.artifacts.progress import Progress
from opgap.artifacts.report import Stage
from opgap.configs.sweep import Cell, Model
from opgap.tasks.context import RunContext

PER_MODEL_STAGES: tuple[Stage, ...] = ("export", "handles")


@dataclass(frozen=True)
class Work:
    """One stage's input. A stage that runs once per model gets all of that model's cells."""

    context: RunContext
    stage: Stage
    cells: tuple[Cell, ...]
    progress: Progress

    @property
    def cell(self) -> Cell:
        return self.cells[0]

    @property
    def model(self) -> Model:
        return self.cell.model

    @property
    def subject(self) -> str:
        return self.model.name if self.stage in PER_MODEL_STAGES else self.cell.name

    @property
    def title(self) -> str:
        return f"{self.subject} {self.stage}"


@dataclass(frozen=True)
class Outcome:
    result: Record
    is_cached: bool = False
    seconds: float = 0.0


StageTask = Task[..., Any]


def stage_task(stage: Stage) -> Callable[[Callable[[Work], Outcome]], StageTask]:
    def decorate(function: Callable[[Work], Outcome]) -> StageTask:
        @functools.wraps(function)
        def timed(work: Work) -> State[Outcome]:
            start = time.monotonic()
            context = replace(work.context, logger=get_run_logger())
            outcome = function(replace(work, context=context))
            outcome = replace(outcome, seconds=time.monotonic() - start)
            return Completed(name="Cached" if outcome.is_cached else "Completed", data=outcome)

        return Task(
            timed,
            name=stage,
            task_run_name="{work.title}",
            # The store is the cache. Prefect's would key on the arguments, not on content.
            cache_policy=NO_CACHE,
            persist_result=False,
        )

    return decorate
