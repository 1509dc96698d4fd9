"""One flow run in this process."""

from datetime import datetime, timezone
from typing import Any

import httpx
from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.deployments.runner import DeploymentApplyError
from prefect.exceptions import Abort, ObjectNotFound, Pause, PrefectHTTPStatusError
from prefect.flow_engine import run_flow
from prefect.settings import get_current_settings, temporary_settings
from prefect.states import Pending

from opgap.flows.commands.deployments import manual_deployment
from opgap.flows.observer import OBSERVER, Observer
from opgap.flows.prefect.recording import host_tag, wait_for_automations
from opgap.flows.prefect.server import ServerError, prefect_server
from opgap.flows.sweep import sweep_flow
from opgap.tasks.stages.context import RunCancelled


def run_here(parameters: dict[str, Any], flow: Flow[..., Any] = sweep_flow) -> None:
    """Raises what kept the flow from its report. A gap or an error in a cell is not that."""
    is_embedded, started = not get_current_settings().api.url, datetime.now(timezone.utc)
    observer = OBSERVER.get() or Observer()
    try:
        # On a copy of the settings, which the run may change.
        with prefect_server(), temporary_settings():
            state = run_flow(
                flow, _create_flow_run(flow, parameters), parameters, return_type="state"
            )
            assert isinstance(state, State)
            if is_embedded and state.is_failed():
                wait_for_automations(started)
        outcome = getattr(state.data, "result", state.data)
        if isinstance(outcome, BaseException):
            raise outcome
        if state.is_cancelled():
            raise RunCancelled(state.message)
        if not (state.is_completed() or state.is_failed()):
            raise ServerError(f"Prefect ended the run as {state.name}: {state.message}")
    except Pause:
        again = f"opgap rerun {observer.run.id}" if flow is sweep_flow and observer.run else ""
        raise RunCancelled(
            "The run was paused in Prefect. Resume it there, while 'opgap ui' runs."
            + f" Or finish it here: {again}" * bool(again)
        ) from None
    except (Abort, ObjectNotFound):
        if not (observer.run and observer.run.is_finished()):
            raise RunCancelled("The run was deleted in Prefect as it started.") from None
        observer.warned("The run was deleted in Prefect. Its results are in the store.")
    except httpx.HTTPError as error:
        if observer.run and observer.run.is_finished():
            observer.has_lost_server = True
            observer.warned("The Prefect server was lost, so it lacks this run's end.")
            return
        reason = str(error).partition("\n")[0]
        raise ServerError(
            f"The Prefect server failed: {reason}. Check that it runs and its disk is not full."
            " Then 'opgap rerun' finishes the sweep."
        ) from error


def _create_flow_run(flow: Flow[..., Any], parameters: dict[str, Any]) -> FlowRun:
    with get_client(sync_client=True) as client:
        try:
            # Where an event loop runs, as in a notebook, Prefect would return a coroutine.
            deployment_id: Any = manual_deployment(flow).apply(_sync=True)  # type: ignore[call-arg]
        except (DeploymentApplyError, PrefectHTTPStatusError):
            # An account that may not deploy can still run.
            return client.create_flow_run(flow, parameters=parameters, state=Pending())
        # Pending, so that no runner takes it for its own.
        return client.create_flow_run_from_deployment(
            deployment_id, parameters=parameters, state=Pending(), tags=[host_tag()]
        )
