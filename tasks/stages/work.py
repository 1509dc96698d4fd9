"""What a stage or a search is given, and what it gives back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Generic, ParamSpec

from typing_extensions import TypeVar

from opgap.artifacts.formats import Record
from opgap.artifacts.keys import content_key
from opgap.artifacts.report.environments import EnvironmentReport
from opgap.artifacts.report.schema import Failure, Stage, StageStatus
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.local import StoredT
from opgap.artifacts.store.results import NotRun
from opgap.configs.dims import Size
from opgap.configs.environments import crossed_name
from opgap.configs.errors import Unavailable
from opgap.configs.sweep import Cell
from opgap.tasks.stages.context import SEARCH_LOG, RunContext
from opgap.tasks.stages.failure import ResultT, StageFailed, as_stage_failure
from opgap.tasks.stages.handover import Handover
from opgap.tasks.stages.kinds import kind_of
from opgap.tasks.stages.pool import POOL
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.stages.versions import toolchain_digest
from opgap.tasks.workers.environments import toolchain_of
from opgap.tasks.workers.messages import Blame
from opgap.tasks.workers.toolchain import Toolchain

FoundT = TypeVar("FoundT", default=Any, covariant=True)
Parameters = ParamSpec("Parameters")
JobFunction = Callable[Concatenate[StoredCell, Parameters], ResultT]


@dataclass(frozen=True)
class Outcome(Generic[FoundT]):
    result: FoundT
    """A stage's record, or what a search has found, which is mostly the cell's whole progress."""
    is_cached: bool = False
    seconds: float = 0.0
    peak_bytes: int = 0
    programs: Sequence[Record | StageFailed] = ()
    """A script has a result for each."""


@dataclass(frozen=True)
class Work:
    """A stage that runs once per model gets all of that model's cells."""

    context: RunContext
    stage: Stage
    """For a search, the last that ran."""
    cells: tuple[Cell, ...]
    progress: Progress
    failure: StageFailed | None = None
    is_forced: bool = False
    fixed_size: Size | None = None
    """For a backend without dynamic shapes, another size than the cell's own."""
    wants_taps: bool = True
    samples: frozenset[int] | None = None
    """The only ones to run. None for all."""
    handover: Handover | None = None
    is_on_runtime: bool = False
    """Its jobs go to the environment that runs the program, and not to the one that lowers it."""
    worse_below_db: float | None = None
    """Below this SQNR, the cell has got worse since its baseline."""

    @property
    def cell(self) -> Cell:
        return self.progress.resolve(self.cells[0])

    @property
    def toolchain(self) -> Toolchain:
        cell = self.cells[0]
        environment = cell.runtime if self.is_on_runtime and cell.runtime else cell.environment
        return toolchain_of(environment, self.context.run.id, self.tell, self.context.may_upgrade)

    @property
    def on_runtime(self) -> "Work":
        return replace(self, is_on_runtime=True)

    @property
    def is_per_model(self) -> bool:
        return self.stage in kind_of(self.cells[0]).per_model_stages

    @property
    def stored(self) -> StoredCell:
        return StoredCell(self.context.store, self.cell, self.progress)

    @property
    def is_deferring_taps(self) -> bool:
        """Where tokens are judged, a fault that only taps show is a gap too."""
        can_wait = not (self.cell.target.devtools or self.stored.exported.prompts)
        return self.context.taps == "failing" and can_wait

    @property
    def subject(self) -> str:
        cell = self.cell
        return (
            crossed_name(cell.model.name, cell.target.environment)
            if self.is_per_model
            else cell.name
        )

    def within(self, **context: Any) -> "Work":
        return replace(self, context=replace(self.context, **context))

    def on_core(self, cpu: str | None) -> "Work":
        """With its programs run on that emulated core. With None, it stays as it is."""
        cells = (replace(it, target=it.target.on_core(cpu)) if cpu else it for it in self.cells)
        return replace(self, cells=(*cells,))

    @property
    def where_it_ran(self) -> "Work":
        """So that a piece of its model runs there too."""
        return self.on_core(self.progress.execute.shipped.cpu if self.progress.execute else None)

    def having(self, **results: object) -> "Work":
        return replace(self, progress=self.progress.model_copy(update=results))

    def title(self, part: str = "") -> str:
        return f"{self.subject} {self.stage}{f' ({part})' if part else ''}"

    def tell(self, news: str) -> None:
        """How a long search is going: for Prefect's log, and for whoever watches this process."""
        for logger in (self.context.logger, SEARCH_LOG):
            logger.info("%s: %s", self.subject, news)

    def entry(self, kind: str, *parts: object) -> str:
        """Where the result for these parts is stored. A forced stage gets an entry of its own."""
        salt = self.context.run.id if self.is_forced else None
        return f"{kind}/{content_key(parts, toolchain_digest(self.toolchain), salt)}"

    def run(
        self,
        part: str,
        job: JobFunction[Parameters, ResultT],
        *arguments: Parameters.args,
        **none: Parameters.kwargs,
    ) -> ResultT:
        """Calls the job in a worker, with the stored cell as its first argument."""
        context = replace(self.context, toolchain=self.toolchain)
        # A custom operator may start threads of its own, which a fork would lack.
        has_operators = self.progress.export and self.progress.export.user_code
        stored = replace(self.stored, processes=1 if has_operators else context.processes)
        result: ResultT = context.run_job(self.title(part), str(job), stored, *arguments)
        return result

    def build_once(
        self,
        part: str,
        entry: str,
        kind: type[StoredT],
        job: Callable[Concatenate[StoredCell, str, Parameters], StoredT],
        *arguments: Parameters.args,
        **none: Parameters.kwargs,
    ) -> Outcome[StoredT]:
        """The entry from the store, or else from the job, whose second argument is its name."""
        return self.reuse(part, entry, kind) or Outcome(
            self.run(part, job, entry, *arguments, **none)
        )

    def reuse(self, part: str, entry: str, kind: type[StoredT]) -> Outcome[StoredT] | None:
        if known := self.context.store.find(entry, kind):
            if (peak_bytes := self.context.made_ahead.pop(entry, None)) is not None:
                self.context.peaks.append(peak_bytes)
                return Outcome(known)
            self.context.logger.info("%s: reused %s", self.title(part), entry)
            return Outcome(known, is_cached=True)
        if not self.context.warms_up:
            POOL.warm_up(self.toolchain)
        return None

    def described(self, name: str | None) -> EnvironmentReport:
        """Its toolchain, as far as that could be had."""
        name = name or self.cells[0].environment.name
        try:
            return self.toolchain.report(name)
        except Unavailable:
            return EnvironmentReport(name=name)

    def after(self, outcome: Outcome[Any] | StageFailed) -> "Work":
        """With the stage or search done."""
        stage, cell = self.stage, self.cells[0]
        has_runtime = cell.runtime and not self.is_per_model
        runtime = self.on_runtime.described(cell.target.runs_in) if has_runtime else None
        progress = self.having(
            environment=self.described(cell.target.environment), runtime=runtime
        ).progress
        if isinstance(outcome, StageFailed):
            # The search for other sizes repeats the backend's stages, after the last one.
            whose = outcome.whose("lower" if outcome.diagnosis else stage)
            failure = Failure(stage=stage, message=outcome.message, whose=whose, log=outcome.log)
            progress = progress.after(stage, "failed", failure)
            progress = progress.model_copy(update={"diagnosis": outcome.diagnosis})
            return replace(self, progress=progress, failure=outcome)
        result = outcome.result
        status: StageStatus = "cached" if outcome.is_cached else "ran"
        status = "skipped" if isinstance(result, NotRun) else status
        progress = result if isinstance(result, Progress) else progress.after(stage, status, result)
        progress = progress.costing(stage, outcome.seconds, outcome.peak_bytes)
        return replace(self, progress=progress)


def outcome_of(function: Callable[[Work], Outcome | Progress], work: Work) -> Outcome | StageFailed:
    """Of a stage or a search, with its time and memory."""
    start, context = time.monotonic(), replace(work.context, peaks=[])
    try:
        result = function(replace(work, context=context))
    except (StageFailed, Unavailable, OSError) as error:
        failure = as_stage_failure(error)
        return Outcome(NotRun(reason=failure.message)) if failure.blame is Blame.SET_UP else failure
    outcome = result if isinstance(result, Outcome) else Outcome(result)
    return replace(
        outcome,
        seconds=outcome.seconds + time.monotonic() - start,
        peak_bytes=max(context.peaks, default=0),
    )
