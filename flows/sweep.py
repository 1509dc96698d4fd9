"""The sweep flow."""

from collections import Counter

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.states import Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from opgap.artifacts.report import Report
from opgap.artifacts.runs import RunFolder
from opgap.artifacts.store import Store
from opgap.configs.loading import load_sweep
from opgap.flows.observer import OBSERVER, Observer
from opgap.flows.pipeline import Pipeline
from opgap.flows.recording import wait_for_task_runs
from opgap.flows.resources import worker_count, worker_limits
from opgap.tasks.context import RunContext

_MOST_WORKERS = 1024
_MOST_CELLS_NAMED = 5


@flow(
    name="opgap-sweep",
    persist_result=False,
    # The pipeline decides how many tasks run at once.
    task_runner=ThreadPoolTaskRunner(max_workers=_MOST_WORKERS),
)
def sweep_flow(
    sweep_file: str | None = None,
    models: list[str] | None = None,
    targets: list[str] | None = None,
    inputs: list[str] | None = None,
    calibration: list[str] | None = None,
    store: str | None = None,
    strict: bool = False,
) -> State[None]:
    """Runs models × targets through export, handles, partition, lower, execute and gap.

    Args:
        sweep_file: The sweep's YAML file, read as the run starts.
        models: Only these models: names from the file, or sources.
        targets: Only these targets.
        inputs: Test samples for every model, instead of the file's.
        calibration: Calibration samples for every model, instead of the file's.
        store: Where results are kept.
        strict: Fail the run also for a cell that could not run.
    """
    flow_context = FlowRunContext.get()
    assert flow_context is not None
    assert flow_context.flow_run is not None
    flow_run_id = flow_context.flow_run.id
    sweep = load_sweep(sweep_file, models or (), targets or (), inputs or (), calibration or ())
    run = RunFolder.create(Store.at(store), sweep, str(flow_run_id))
    flow_context.client.update_flow_run(flow_run_id, name=f"{sweep.name} {run.id}")
    observer = OBSERVER.get() or Observer()
    observer.run_started(run, sweep)
    pipeline = Pipeline(
        RunContext(run, worker_limits(sweep), worker_count(sweep)), sweep.cells(), observer
    )
    try:
        pipeline.run()
        report = run.finish()
    finally:
        if not wait_for_task_runs(flow_run_id, pipeline.task_count):
            get_run_logger().warning("The server has not yet recorded every task run.")
    return _final_state(report, strict)


def _final_state(report: Report, strict: bool) -> State[None]:
    counts = Counter(cell.verdict for cell in report.cells)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    failing = report.failing_cells(strict)
    if not failing:
        return Completed(message=f"Run {report.run}: {summary}.")
    named = ", ".join(f"{cell.name} ({cell.verdict})" for cell in failing[:_MOST_CELLS_NAMED])
    more = (
        f" and {len(failing) - _MOST_CELLS_NAMED} more" if len(failing) > _MOST_CELLS_NAMED else ""
    )
    return Failed(message=f"Run {report.run}: {summary}. Unexpected: {named}{more}.")
