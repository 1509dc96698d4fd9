"""Turns a stage's function into a Prefect task."""

import functools
import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.states import Completed, Failed

from opgap.artifacts.formats import Record
from opgap.artifacts.keys import content_key
from opgap.artifacts.progress import Progress
from opgap.artifacts.report import Stage, StageStatus
from opgap.artifacts.results import NotRun
from opgap.configs.dims import Size
from opgap.configs.sweep import Cell, Model
from opgap.tasks.context import RunContext, StageFailed, as_stage_failure
from opgap.tasks.news import NEWS
from opgap.tasks.toolchain import toolchain_digest
from opgap.tasks.workers.messages import Blame

PER_MODEL_STAGES: tuple[Stage, ...] = ("export", "handles")
RETRY_DELAYS_SECONDS = [2.0, 6.0, 18.0]


@dataclass(frozen=True)
class Work:
    """One stage's input. A stage that runs once per model gets all of that model's cells."""

    context: RunContext
    stage: Stage
    cells: tuple[Cell, ...]
    progress: Progress
    is_forced: bool = False
    fixed_size: Size | None = None
    """For a backend without dynamic shapes, another size than the cell's own."""
    wants_taps: bool = True
    samples: frozenset[int] | None = None
    """The only ones to run. None for all."""
    lowers_next: bool = False
    """This process also runs the lower stage, so the partition stage's worker can start on it."""
    worse_below_db: float | None = None
    """Below this SQNR, the cell has got worse since its baseline."""

    def tell(self, news: str) -> None:
        """How a long search is going: for Prefect's log, and for whoever watches this process."""
        self.context.logger.info("%s: %s", self.subject, news)
        NEWS.info("%s: %s", self.subject, news)

    def entry(self, kind: str, *parts: object) -> str:
        """Where the result for these parts is stored. A forced stage gets an entry of its own."""
        salt = self.context.run.id if self.is_forced else None
        return f"{kind}/{content_key(parts, toolchain_digest(), salt)}"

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
    peak_bytes: int = 0

    @property
    def status(self) -> StageStatus:
        if isinstance(self.result, NotRun):
            return "skipped"
        return "cached" if self.is_cached else "ran"


StageTask = Task[..., Any]
_FUNCTIONS: dict[Stage, Callable[[Work], Outcome]] = {}


def run_stages(work: Work, until: Stage = "gap", diagnoses: bool = False) -> Progress:
    """The stages that a variant of the cell still lacks, inside the task that is running."""
    progress, work = work.progress, replace(work, lowers_next=until != "partition")
    while (stage := progress.next_stage) and getattr(progress, until) is None:
        importlib.import_module(f"opgap.tasks.{stage}.task")
        run = _diagnosing(_FUNCTIONS[stage]) if diagnoses else _FUNCTIONS[stage]
        outcome = run(replace(work, stage=stage, progress=progress))
        progress = progress.after(stage, outcome.status, outcome.result, outcome.seconds)
    return progress


def _diagnosing(function: Callable[[Work], Outcome]) -> Callable[[Work], Outcome]:
    def run(work: Work) -> Outcome:
        try:
            return function(work)
        except StageFailed as failure:
            # Only now, since a diagnosis runs stages itself.
            from opgap.tasks.locate.diagnosis import diagnose

            raise diagnose(work, failure) from None

    return run


def stage_task(stage: Stage) -> Callable[[Callable[[Work], Outcome]], StageTask]:
    def decorate(function: Callable[[Work], Outcome]) -> StageTask:
        _FUNCTIONS[stage] = function

        @functools.wraps(function)
        def timed(work: Work) -> State[Any]:
            start = time.monotonic()
            context = replace(work.context, logger=get_run_logger(), peaks=[])
            try:
                outcome = _diagnosing(function)(replace(work, context=context))
            except (StageFailed, OSError) as error:
                if isinstance(error, StageFailed) and error.blame is Blame.SET_UP:
                    data = Outcome(NotRun(reason=error.message))
                    return Completed(name="NotRun", message=error.message, data=data)
                # As a state: raised, Prefect would log a traceback that only shows opgap waiting.
                return Failed(message=str(error), data=as_stage_failure(error))
            peak_bytes = max(context.peaks, default=0)
            outcome = replace(outcome, seconds=time.monotonic() - start, peak_bytes=peak_bytes)
            return Completed(name="Cached" if outcome.is_cached else "Completed", data=outcome)

        return Task(
            timed,
            name=stage,
            task_run_name="{work.title}",
            # The store is the cache. Prefect's would key on the arguments, not on content.
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_DELAYS_SECONDS),
            retry_delay_seconds=RETRY_DELAYS_SECONDS,
            retry_condition_fn=_may_pass,
        )

    return decorate


def _may_pass(task: StageTask, task_run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    # Prefect wraps a failed state that a task returns in another.
    while isinstance(error, State):
        error = error.data
    return isinstance(error, StageFailed) and error.blame is Blame.CHANCE
