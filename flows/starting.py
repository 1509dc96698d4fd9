"""Decides what a new run starts from: a sweep file, or an earlier run."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from opgap.artifacts.history.saved import SavedReport
from opgap.artifacts.report.schema import STAGES, Stage
from opgap.artifacts.runs.folder import LATEST, Header, RunFolder
from opgap.artifacts.runs.progress import Progress, entries_in
from opgap.artifacts.store.local import Store, Stored
from opgap.configs.errors import ConfigError, NotFoundError, suggest
from opgap.configs.loading import Request
from opgap.configs.sweep import SEARCH_SECONDS, Sweep
from opgap.flows.outdated import first_outdated_stages, require_unchanged
from opgap.flows.rereading import refreshed
from opgap.tasks.stages.kinds import kind_of

_FORCED_BY_DEFAULT: Stage = "execute"


@dataclass(frozen=True)
class Start:
    request: Request
    sweep: Sweep
    parent: RunFolder | None = None
    inherited: Sequence[Progress] = ()
    forced: frozenset[str] = frozenset()
    """The cells whose stages may not come from the store."""
    warning: str | None = None
    to_fix: frozenset[str] | None = None
    """The cells to search cures for. None unless this is a fix."""
    max_bytes: int | None = None
    baseline: bytes | None = None
    """The content of the file that it is compared with."""
    is_scheduled: bool = False
    is_late_retry: bool = False

    def create_run(self, store: Store, flow_run_id: str | None) -> RunFolder:
        parent = self.parent
        header = Header(
            parent=parent.id if parent else None,
            first_run=(parent.header().first_run or parent.id) if parent else None,
            flow_run_id=flow_run_id,
            request=self.request,
            sweep=self.sweep,
            forced=tuple(sorted(self.forced)),
            is_fix=self.to_fix is not None or bool(parent and parent.header().is_fix),
            is_scheduled=parent.header().is_scheduled if parent else self.is_scheduled,
            is_late_retry=self.is_late_retry,
        )
        return RunFolder.create(store, header, self.inherited, self.baseline)


class Launch(Request):
    """The flow's parameters: a sweep, or an earlier run to rerun or to fix."""

    file: str | None = Field(default=None, alias="sweep_file")
    store: str | None = None
    strict: bool = False
    junit: str | None = None
    rerun: str | None = None
    from_stage: Stage | None = None
    cells: tuple[str, ...] = ()
    fix: str | None = None
    search_s: float | None = None
    max_bytes: int | None = None
    """In a fix, a program that is larger is bad too, and each cure is the best that fits."""

    @classmethod
    def of(cls, **options: Any) -> "Launch":
        """None is an option that was not given."""
        return cls(**{name: it for name, it in options.items() if it is not None})

    def parameters(self) -> dict[str, Any]:
        given = self.model_dump(mode="json", by_alias=True)
        return {name: value for name, value in given.items() if value}

    def start(self, store: Store, is_dry: bool = False) -> Start:
        """A dry one only checks that the run can start."""
        if not (self.fix or self.rerun):
            return start_afresh(
                store, Request(**{it: getattr(self, it) for it in Request.model_fields})
            )
        parent = RunFolder.find(store, self.fix or self.rerun)
        if self.fix:
            return _start_fix(parent, self, is_dry)
        return Rerun(parent, self.from_stage, self.models, self.targets, self.cells).start(is_dry)

    def start_again(self, earlier: RunFolder) -> Start:
        """For Prefect's Retry and Resume."""
        header = earlier.header()
        if self.fix:
            return self.model_copy(update={"fix": header.parent}).start(earlier.store)
        start = Rerun(earlier, is_retry=not header.is_fix).start()
        return replace(start, is_late_retry=earlier.has_later_night())


def start_afresh(store: Store, request: Request) -> Start:
    sweep = request.load()
    if file := sweep.baseline_file:
        return Start(request, sweep, baseline=_read_baseline(file, sweep))
    if sweep.baseline:
        try:
            pinned = RunFolder.find(store, sweep.baseline)
        except NotFoundError as error:
            raise ConfigError(f"baseline: {error}") from None
        # Or else the same command would pass at its second try.
        is_stopped = sweep.baseline.lower() == LATEST and pinned.report().gate_failures
        sweep = sweep.model_copy(update={"baseline": None if is_stopped else pinned.id})
    return Start(request, sweep)


def _read_baseline(file: Path, sweep: Sweep) -> bytes:
    if not file.is_file():
        raise ConfigError(f"baseline: {file} is no plain file. Save the report in one.")
    content = file.read_bytes()
    cells = SavedReport.parse(content, str(file)).report.cells
    known = [cell.name for cell in cells if cell.verdict != "not_run"]
    if {*known}.isdisjoint(cell.name for cell in sweep.cells()):
        wanted = sweep.cells()[0].name
        raise ConfigError(
            f"baseline: {file} has a result for none of these cells, such as {wanted}."
            f" {suggest(wanted, known)} Give the models the names that they have there."
        )
    return content


@dataclass(frozen=True)
class Rerun:
    """The failed and unfinished stages of a run, and whatever else the filters force."""

    parent: RunFolder
    from_stage: Stage | None = None
    models: Sequence[str] = ()
    targets: Sequence[str] = ()
    cells: Sequence[str] = ()
    runs_own_code: bool = True
    """A script or a recipe whose cell failed runs again, since the user may have fixed it."""
    is_retry: bool = False
    """So does any model with a gap or an error, and any cell that the file now has otherwise."""

    def forced_cells(self) -> frozenset[str]:
        header = self.parent.header()
        if self.parent.is_live():
            raise ConfigError(
                f"Run {self.parent.id} is still going, in process {header.owner.pid} on"
                f" {header.owner.host}. One that was killed there counts as ended after 2 minutes."
            )
        cells = header.sweep.cells()
        models = _named(self.models, [cell.model.name for cell in cells], "model")
        names = [it for cell in cells for it in (cell.target.name, cell.target.plain_name)]
        targets = _named(self.targets, names, "target")
        forced = _named(self.cells, [cell.name for cell in cells], "cell")
        if models or targets or (self.from_stage and not forced):
            forced |= {
                cell.name
                for cell in cells
                if (not models or cell.model.name in models)
                and (not targets or targets & {cell.target.name, cell.target.plain_name})
            }
        return frozenset(forced)

    def start(self, is_dry: bool = False) -> Start:
        header, forced = self.parent.header(), self.forced_cells()
        if is_dry:
            return Start(header.request, header.sweep, self.parent)
        cells = header.sweep.cells()
        # A model's cells share entries, and checking one reads all of it.
        is_intact = functools.cache(lambda entry: bool(self.parent.store.find(entry, Stored)))
        before = [(cell, self.parent.progress(index)) for index, cell in enumerate(cells)]
        bad = {cell.model.name for cell, it in before if it.verdict in ("gap", "error")}
        inherited = [
            Progress()
            if self.is_retry and cell.model.name in bad
            else self._inherit(progress, cell.name in forced, is_intact)
            for cell, progress in before
        ]
        sweep, inherited, warning = refreshed(header, inherited, takes_edits=self.is_retry)
        outdated = first_outdated_stages([*zip(sweep.cells(), inherited, strict=True)])
        if any(outdated):
            inherited = [
                progress.before(stage) if stage else progress
                for progress, stage in zip(inherited, outdated, strict=True)
            ]
            warning = warning or (
                f"An environment has changed since run {self.parent.id}, so its cells are repeated."
            )
        # What a killed rerun was forced to repeat has still to be repeated.
        forced |= set() if self.parent.is_finished() else set(header.forced)
        start = Start(header.request, sweep, self.parent, inherited, forced, warning)
        return replace(start, baseline=self.parent.baseline())

    def _inherit(
        self, progress: Progress, is_forced: bool, is_intact: Callable[[str], bool]
    ) -> Progress:
        limits = [progress.first_missing_stage]
        if self.runs_own_code and progress.error and progress.export and progress.export.own:
            limits.append("export")
        if progress.gap and progress.verdict == "not_run":
            # What kept it from a pass may have been the device, or a missing emulator.
            limits.append("execute")
        if is_forced:
            limits.append(self.from_stage or _FORCED_BY_DEFAULT)
        first = min((stage for stage in limits if stage), key=STAGES.index, default=None)
        for stage in STAGES[: STAGES.index(first)] if first else STAGES:
            if not all(is_intact(stored.entry) for stored in entries_in(getattr(progress, stage))):
                return progress.before(stage)
        return progress.before(first)


def _start_fix(parent: RunFolder, launch: Launch, is_dry: bool) -> Start:
    """The run again, with cures for its gaps and errors."""
    chosen, report = Rerun(parent, cells=launch.cells).forced_cells(), parent.report()
    bad = {cell.name for cell in report.cells if cell.verdict in ("gap", "error")}
    most = launch.max_bytes or math.inf
    bad |= {cell.name for cell in report.cells if (cell.program_bytes or 0) > most}
    for index, cell in enumerate(report.cells):
        if cell.name in chosen or {cell.name} == bad:
            require_replay(parent, index)
    if fine := sorted(chosen - bad):
        raise ConfigError(f"{fine[0]} is no gap or error, so there is nothing to fix.")
    start = Rerun(parent, runs_own_code=False).start(is_dry)
    seconds = launch.search_s or start.sweep.search_s or SEARCH_SECONDS
    sweep = start.sweep.model_copy(update={"search_s": seconds, "baseline": parent.id})
    to_fix = chosen or frozenset(bad)
    results = [
        (it, parent.progress(at)) for at, it in enumerate(sweep.cells()) if it.name in to_fix
    ]
    require_unchanged(parent, results)
    return replace(start, sweep=sweep, to_fix=to_fix, max_bytes=launch.max_bytes, baseline=None)


def require_replay(run: RunFolder, index: int) -> None:
    cell, progress = run.header().sweep.cells()[index], run.progress(index)
    why = kind_of(cell)(cell.target, progress.export).why_no_replay if progress.export else None
    if why := why or (progress.partition.no_plan if progress.partition else None):
        raise ConfigError(
            f"opgap cannot lower {cell.name} again: {why}. Run 'opgap check' on a script whose"
            " steps it can repeat, or sweep the model itself."
        )


def _named(wanted: Sequence[str], known: list[str], what: str) -> set[str]:
    by_lower_case = {name.lower(): name for name in known}
    for name in wanted:
        if name.lower() not in by_lower_case:
            raise ConfigError(f"The run has no {what} '{name}'. {suggest(name, known)}")
    return {by_lower_case[name.lower()] for name in wanted}
