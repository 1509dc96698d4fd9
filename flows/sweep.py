"""The sweep flow."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from uuid import UUID

from prefect import flow, get_run_logger
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import Abort
from prefect.states import Completed, Failed

from opgap.artifacts.pages.junit import write_junit
from opgap.artifacts.report import change_wording, wording
from opgap.artifacts.report.schema import Report, Stage
from opgap.artifacts.runs.folder import RUN_ID, RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.store.local import Store
from opgap.artifacts.store.opening import open_store
from opgap.configs.sweep import TapPolicy
from opgap.flows.head_start import BEGUN
from opgap.flows.observer import OBSERVER, Observer
from opgap.flows.prefect.endings import ending, this_flow_run
from opgap.flows.prefect.executors import open_executors
from opgap.flows.prefect.logs import leave_out_what_is_explained
from opgap.flows.prefect.progress import ProgressReporter
from opgap.flows.prefect.publishing import publish, withdraw_progress
from opgap.flows.prefect.recording import (
    close_if_abandoned,
    is_answering,
    is_deleted,
    stop_retrying,
    wait_for_end,
)
from opgap.flows.running import finish, run_cells
from opgap.flows.starting import Launch, Start
from opgap.tasks.workers.lifetime import die_with_server

_MOST_CELLS_NAMED = 5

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
    die_with_server()
    return ending(partial(_sweep, options))


def _sweep(options: Launch) -> State[None]:
    flow_run, junit = this_flow_run(), options.junit and Path(options.folder, options.junit)
    if junit and not _is_repeated(flow_run):
        # If this run fails early, the last one's results must not pass for its own.
        junit.unlink(missing_ok=True)
    store = open_store(options.store)
    store.prepare()
    if earlier := _earlier_attempt(store, flow_run):
        wait_for_end(earlier)
        withdraw_progress(flow_run.id)
    if begun := BEGUN.get():
        start, run = begun
        run.join_flow_run(str(flow_run.id))
    else:
        with store.locked():
            start = options.start_again(earlier) if earlier else _start(options, store, flow_run)
            run = start.create_run(store, str(flow_run.id))
    with run.being_worked_on():
        _name_flow_run(flow_run, run, start, is_again=bool(earlier))
        _run_cells(run, start, flow_run.id)
        report = finish(run)
    if junit and not start.is_late_retry:
        write_junit(junit, report, report.failing_cells(options.strict))
    if not is_answering():
        # Someone who has started the run by hand is waiting for its results.
        if OBSERVER.get():
            stop_retrying()
    elif is_deleted(flow_run.id):
        raise Abort
    else:
        publish(StoredRun(run), report)
    return _final_state(report, options.strict)


def _start(options: Launch, store: Store, flow_run: FlowRun) -> Start:
    start = replace(options.start(store), is_scheduled=_has_a_schedule(flow_run))
    if options.rerun and start.parent:
        close_if_abandoned(start.parent)
    return start


def _has_a_schedule(flow_run: FlowRun) -> bool:
    """Also if it was started in the UI, ahead of its first night."""
    if not flow_run.deployment_id or OBSERVER.get():
        return False
    with get_client(sync_client=True) as client:
        return bool(
            flow_run.auto_scheduled or client.read_deployment(flow_run.deployment_id).schedules
        )


def _is_repeated(flow_run: FlowRun) -> bool:
    """Prefect retries and resumes a flow run under the same id, and counts only a retry."""
    return flow_run.run_count > 1 or bool(RUN_ID.search(flow_run.name))


def _earlier_attempt(store: Store, flow_run: FlowRun) -> RunFolder | None:
    if not _is_repeated(flow_run):
        return None
    runs = (run for run in reversed(RunFolder.all(store)) if run.exists())
    return next((run for run in runs if run.header().flow_run_id == str(flow_run.id)), None)


def _name_flow_run(flow_run: FlowRun, run: RunFolder, start: Start, is_again: bool) -> None:
    """It ends with the run's id. One that was started in the UI keeps its name from there."""
    name = f"{start.sweep.name}{' fix' * run.header().is_fix}"
    if is_again or not (OBSERVER.get() or flow_run.auto_scheduled):
        name = RUN_ID.sub("", flow_run.name).strip() if flow_run.deployment_id else name
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, name=f"{name} {run.id}")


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
    again = f", a retry of {report.night}" * bool(report.first_run and not report.is_fix)
    summary = f"Run {report.run}{again}: {wording.count_text(report)}."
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
