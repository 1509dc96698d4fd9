"""The sweep flow."""

import re
from dataclasses import replace
from pathlib import Path
from uuid import UUID

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Completed, Failed

from opgap.artifacts.pages.junit import write_junit
from opgap.artifacts.report import change_wording, wording
from opgap.artifacts.report.schema import Report, Stage
from opgap.artifacts.runs.folder import RUN_ID, RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.store.local import Store
from opgap.artifacts.store.opening import open_store
from opgap.configs.errors import OpgapError
from opgap.configs.sweep import TapPolicy
from opgap.flows.observer import OBSERVER, Observer
from opgap.flows.prefect.executors import open_executors
from opgap.flows.prefect.logs import leave_out_what_is_explained
from opgap.flows.prefect.progress import ProgressReporter
from opgap.flows.prefect.publishing import publish, withdraw_artifacts
from opgap.flows.prefect.recording import (
    close_if_abandoned,
    is_answering,
    stop_retrying,
)
from opgap.flows.running import finish, run_cells
from opgap.flows.starting import Launch, Rerun, Start
from opgap.tasks.stages.context import RunCancelled
from opgap.tasks.workers.lifetime import die_with_server

_MOST_CELLS_NAMED = 5
_FLAG = re.compile(
    r"(?<![\w-])--(model|target|cell|inputs|calibration|prompts|tokens|devtools|store|fail-on|python)\b"
)


leave_out_what_is_explained()


@flow(name="opgap-sweep", persist_result=False)
def sweep_flow(
    sweep_file: str | None = None,
    models: list[str] | None = None,
    targets: list[str] | None = None,
    inputs: list[str] | None = None,
    calibration: list[str] | None = None,
    baseline: str | None = None,
    strict: bool = False,
    junit: str | None = None,
    store: str | None = None,
    folder: str = ".",
    rerun: str | None = None,
    from_stage: Stage | None = None,
    cells: list[str] | None = None,
    devtools: bool = False,
    imported: list[str] | None = None,
    fix: str | None = None,
    search_s: float | None = None,
    taps: TapPolicy | None = None,
    script: list[str] | None = None,
    program: str | None = None,
    calls: int | None = None,
    prompts: list[str] | None = None,
    tokens: int | None = None,
    max_bytes: int | None = None,
    fail_on: list[str] | None = None,
    python: str | None = None,
    tokenizer: str | None = None,
    metrics: list[str] | None = None,
    sizes: str | None = None,
    cpu: str | None = None,
) -> State[None]:
    """Runs models × targets through export, handles, partition, lower, execute and gap.

    Args:
        sweep_file: The sweep's YAML file, read as the run starts.
        models: Only these models: names from the file, or sources.
        targets: Only these targets.
        inputs: Test samples for every model, instead of the file's.
        calibration: Calibration samples for every model, instead of the file's.
        baseline: The run, or the file of its JSON, to compare with instead of the previous one.
        strict: Fail the run also for a cell that could not run.
        junit: Where to write the results as JUnit XML.
        store: Where results are kept.
        folder: What relative paths start from.
        rerun: Repeat only what failed in this run. Then models, targets and cells force more.
        from_stage: In a rerun, the stage from which to force them.
        cells: In a rerun, cells to force, as MODEL/TARGET.
        devtools: Also write each cell's ETRecord and ETDump.
        imported: An ETRecord, an ETDump and a debug buffer to read, instead of a sweep.
        fix: Search for cures for this run's gaps and errors, or only for those in cells.
        search_s: In a fix, the time for each cell's search.
        taps: Measure the operators of all cells, or only of those that are failing or got worse.
        script: An export script and its arguments, or -m and a module, instead of a sweep.
        program: A finished .pte to check against the models.
        calls: How many calls a model with state gets for each sample, instead of the file's.
        prompts: What every model generates from, instead of the file's.
        tokens: How many it generates for each prompt.
        max_bytes: In a fix, search for the best program of at most this size.
        fail_on: Fail the run also for these changes: worse, slower, larger, less-delegated.
        python: The interpreter or virtual environment to export, lower and run in.
        tokenizer: For every model's text, instead of the file's.
        metrics: For every model, instead of the file's, each as it would be written there.
        sizes: The dynamic sizes to try, instead of the file's.
        cpu: The emulated Arm core for XNNPACK and the CPU kernels.
    """
    options = Launch.of(**locals() | {"folder": Path(folder).resolve()})
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    die_with_server()
    try:
        if junit:
            # If this run fails early, the last one's results must not pass for its own.
            Path(folder, junit).unlink(missing_ok=True)
        chosen_store = open_store(store)
        chosen_store.prepare()
        with chosen_store.locked():
            if retried := _earlier_attempt(chosen_store, context.flow_run):
                start = Rerun(retried, checks_gaps=not retried.header().is_fix).start()
            else:
                start = replace(options.start(chosen_store), is_scheduled=_has_a_schedule(context))
                if rerun and start.parent:
                    close_if_abandoned(start.parent)
            run = start.create_run(chosen_store, str(context.flow_run.id))
        with run.being_worked_on():
            _name_flow_run(context, run, start)
            _run_cells(run, start, context.flow_run.id)
            report = finish(run)
        if junit:
            write_junit(Path(folder, junit), report, report.failing_cells(strict))
        if is_answering():
            publish(StoredRun(run), report)
        else:
            _give_up_on_the_server()
    except RunCancelled as error:
        return Cancelled(message=str(error))
    except (OpgapError, OSError) as error:
        # As a state: raised, Prefect would log a traceback for what the message already explains.
        return Failed(message=_for_whoever_started_it(str(error)), data=error)
    return _final_state(report, strict)


def _give_up_on_the_server() -> None:
    """Someone who has started the run by hand is waiting for its results."""
    if OBSERVER.get():
        stop_retrying()


def _for_whoever_started_it(message: str) -> str:
    """The UI has parameters, and no flags. Ray cannot pickle a flow that names OBSERVER itself."""

    def parameter(flag: re.Match[str]) -> str:
        return f"'{flag[1].replace('-', '_')}{'s' * (flag[1] in ('model', 'target', 'cell'))}'"

    return message if OBSERVER.get() else _FLAG.sub(parameter, message)


def _has_a_schedule(context: FlowRunContext) -> bool:
    """Also if it was started in the UI, ahead of its first night."""
    flow_run = context.flow_run
    if flow_run is None or not flow_run.deployment_id or OBSERVER.get():
        return False
    return flow_run.auto_scheduled or bool(
        context.client.read_deployment(flow_run.deployment_id).schedules  # type: ignore[union-attr]
    )


def _earlier_attempt(store: Store, flow_run: FlowRun) -> RunFolder | None:
    """Prefect retries a flow run under the same id."""
    if flow_run.run_count <= 1:
        return None
    runs = (run for run in reversed(RunFolder.all(store)) if run.exists())
    return next((run for run in runs if run.header().flow_run_id == str(flow_run.id)), None)


def _name_flow_run(context: FlowRunContext, run: RunFolder, start: Start) -> None:
    """It ends with the run's id. One that was started in the UI keeps its name from there."""
    flow_run = context.flow_run
    assert flow_run is not None
    name = f"{start.sweep.name}{' fix' * run.header().is_fix}"
    if flow_run.run_count > 1 or not (OBSERVER.get() or flow_run.auto_scheduled):
        name = RUN_ID.sub("", flow_run.name).strip() if flow_run.deployment_id else name
    context.client.update_flow_run(flow_run.id, name=f"{name} {run.id}")
    if flow_run.run_count > 1:
        withdraw_artifacts(flow_run.id)


def _run_cells(run: RunFolder, start: Start, flow_run_id: UUID) -> None:
    observers = OBSERVER.get() or Observer(), ProgressReporter(flow_run_id)
    for observer in observers:
        observer.run_started(run, start.sweep)
    if start.warning:
        get_run_logger().warning("%s", start.warning)
        observers[0].warned(start.warning)
    with observers[1].working(), open_executors(start.sweep, flow_run_id) as executors:
        run_cells(run, start, *executors, observers)


def _final_state(report: Report, strict: bool) -> State[None]:
    summary = f"Run {report.run}: {wording.count_text(report)}."
    failing = report.failing_cells(strict)
    if not report.fails(strict):
        return Completed(name="Fixed" if report.is_fix else "Completed", message=summary)
    if report.unjudged:
        summary += f" {change_wording.gate_text(report)}"
        changed = {it.name for it in report.failing_changes()}
        failing = [it for it in failing if it.verdict != "pass" or it.name in changed]
    new = {change.name for change in report.changes if "newly_failing" in change.kinds}
    gated = {it.name: change_wording.change_lines(it)[0] for it in report.failing_changes()}
    gated = {it.name: gated[it.name] for it in failing if it.name in gated and not it.culprits}
    named = "; ".join(
        f"{cell.name}{' (new)' * (cell.name in new)}:"
        f" {gated.get(cell.name) or wording.first_culprit_text(cell)}"
        for cell in sorted(failing, key=lambda cell: cell.name not in new)[:_MOST_CELLS_NAMED]
    )
    more = (
        f"; and {len(failing) - _MOST_CELLS_NAMED} more" if len(failing) > _MOST_CELLS_NAMED else ""
    )
    return Failed(message=f"{summary} {named}{more}".rstrip())
