"""The hunt flow."""

from functools import partial
from pathlib import Path

from prefect import flow
from prefect.client.orchestration import get_client
from prefect.exceptions import Abort
from prefect.states import Completed, Failed, State

from opgap.artifacts.hunts import wording
from opgap.artifacts.hunts.folder import Hunt, HuntFolder
from opgap.artifacts.store.opening import open_store
from opgap.configs.hunt import HuntRequest
from opgap.flows.hunting import Hunting
from opgap.flows.observer import OBSERVER
from opgap.flows.prefect.endings import ending, this_flow_run
from opgap.flows.prefect.executors import open_executors
from opgap.flows.prefect.logs import leave_out_what_is_explained
from opgap.flows.prefect.progress import ProgressReporter
from opgap.flows.prefect.publishing import publish_hunt
from opgap.flows.prefect.recording import is_deleted
from opgap.tasks.workers.lifetime import die_with_server

_MOST_NAMED = 5

leave_out_what_is_explained()


@flow(name="opgap-hunt", persist_result=False)
def hunt_flow(
    targets: list[str] | None = None,
    minutes: float = 10.0,
    seed: int | None = None,
    sweep_file: str | None = None,
    python: str | None = None,
    store: str | None = None,
    folder: str = ".",
) -> State[None]:
    """Lowers small random models, and reduces those that a backend gets wrong to their causes.

    Args:
        targets: Only these targets.
        minutes: How long to hunt.
        seed: For the models. By default, another each time.
        sweep_file: A sweep's YAML file, for its targets, environments and resources.
        python: The interpreter or virtual environment to lower and run in.
        store: Where findings are kept.
        folder: What relative paths start from.
    """
    request = HuntRequest(**locals() | {"targets": targets or (), "folder": Path(folder).resolve()})
    die_with_server()
    return ending(partial(_judged, request), "The hunt was cancelled. What it had found is kept.")


def _judged(request: HuntRequest) -> State[None]:
    result = _hunt(request)
    new = [
        f"{it.backend}: {wording.finding_text(it)}" for it in result.findings if it.id in result.new
    ]
    more = [f"and {len(new) - _MOST_NAMED} more"] * (len(new) > _MOST_NAMED)
    message = (
        f"Hunt {result.run}: {wording.count_text(result)}. {'; '.join(new[:_MOST_NAMED] + more)}"
    )
    return (Failed if result.fails else Completed)(message=message.rstrip())


def _hunt(request: HuntRequest) -> Hunt:
    sweep, store = request.load(), open_store(request.store)
    store.prepare()
    run, flow_run_id = HuntFolder.start(store), this_flow_run().id
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run_id, name=f"{sweep.name} hunt {run.id}")
    with open_executors(sweep, flow_run_id) as executors:
        hunting = Hunting(run, request, sweep, *executors)
        reporter = ProgressReporter(flow_run_id, lambda: hunting.percent)
        for observer in filter(None, [reporter, OBSERVER.get()]):
            observer.run = run
        with reporter.working():
            result = hunting.hunt()
    if is_deleted(flow_run_id):
        raise Abort
    publish_hunt(sweep.name, result)
    return result
