"""Keeps the Prefect server's record of a run whole."""

import functools
import socket
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from urllib.parse import urlsplit
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import TERMINAL_STATES, StateType
from prefect.context import SettingsContext, get_settings_context
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings
from prefect.states import Crashed

from opgap.artifacts.runs.folder import DamagedRecord, RunFolder
from opgap.flows.prefect.loopback import is_loopback

_PATIENCE_SECONDS = 20.0
_AUTOMATION_SECONDS = 8.0
_POLL_SECONDS = 0.1
_FINAL = [state.value for state in TERMINAL_STATES]
_NOT_FINAL = [state.value for state in StateType if state not in TERMINAL_STATES]
# The server turns each id into a variable of one SQL statement.
_IDS_PER_QUERY = 500


def host_tag() -> str:
    return f"host:{socket.gethostname()}"


def polling_pause(here: float, elsewhere: float) -> float:
    """Prefect Cloud allows a whole account a few hundred requests a minute."""
    return (
        here if is_loopback(urlsplit(str(get_current_settings().api.url)).hostname) else elsewhere
    )


def flush_clients() -> None:
    """Sends the queued events and logs. Left until exit, they would find the server gone."""
    EventsWorker.drain_all(timeout=_PATIENCE_SECONDS, at_exit=False)
    APILogWorker.drain_all(timeout=_PATIENCE_SECONDS, at_exit=False)


def is_answering() -> bool:
    """Asked once. Prefect's own client would try a server that is gone for a minute."""
    # Not `temporary_settings`, which takes a tenth of a second to check them all again.
    context, settings = get_settings_context(), get_current_settings().model_copy(deep=True)
    settings.client.max_retries = 0
    with (
        get_client(sync_client=True) as client,
        SettingsContext(profile=context.profile, settings=settings),
    ):
        return client.api_healthcheck() is None


def is_deleted(flow_run_id: UUID) -> bool:
    with get_client(sync_client=True) as client:
        try:
            client.read_flow_run(flow_run_id)
        except ObjectNotFound:
            return True
    return False


def stop_retrying() -> None:
    """Or each of the run's last states would wait a minute for a server that is lost."""
    get_current_settings().client.max_retries = 0


def wait_for_task_runs(ids: Sequence[UUID]) -> bool:
    """Task states travel as events, which the server writes in batches. False on a time-out."""
    with get_client(sync_client=True) as client:

        def have_ended(batch: list[str]) -> bool:
            query = {"task_runs": {"id": {"any_": batch}, "state": {"type": {"any_": _FINAL}}}}
            return bool(client.request("POST", "/task_runs/count", json=query).json() == len(batch))

        texts = [str(task_run_id) for task_run_id in ids]
        batches = (
            texts[start : start + _IDS_PER_QUERY] for start in range(0, len(texts), _IDS_PER_QUERY)
        )
        return all(
            _poll(functools.partial(have_ended, batch), _PATIENCE_SECONDS) for batch in batches
        )


def wait_for_automations(since: datetime) -> None:
    """Gives a server that is about to stop the time to send its notifications."""
    with get_client(sync_client=True) as client:

        def count(*outcomes: str) -> int:
            names = [f"prefect.automation.action.{outcome}" for outcome in outcomes]
            query = {"filter": {"occurred": {"since": since.isoformat()}, "event": {"name": names}}}
            return int(client.request("POST", "/events/filter", json=query).json()["total"])

        if any(automation.enabled for automation in client.read_automations()):
            _poll(
                lambda: 0 < count("triggered") <= count("executed", "failed"), _AUTOMATION_SECONDS
            )


def wait_for_end(run: RunFolder) -> None:
    """One that was paused and resumed at once may still be stopping."""
    _poll(lambda: not run.is_live(), _PATIENCE_SECONDS)


def close_if_abandoned(run: RunFolder) -> None:
    """A flow run whose process was killed would stay Running for ever, and could not be retried."""
    if run.is_finished() or not run.exists():
        return
    try:
        header = run.header()
    except DamagedRecord:
        return
    if header.flow_run_id is None or run.is_live() is not False:
        return
    message = "The process that ran it was killed."
    with get_client(sync_client=True) as client:
        try:
            flow_run = client.read_flow_run(UUID(header.flow_run_id))
        except ObjectNotFound:
            return
        # Its name holds the id of its latest attempt, which may be going on now.
        if flow_run.state and flow_run.state.is_running() and flow_run.name.endswith(run.id):
            client.set_flow_run_state(flow_run.id, Crashed(message=message), force=True)
            crash_unfinished_task_runs(flow_run.id, message)


def crash_unfinished_task_runs(flow_run_id: UUID, message: str) -> None:
    unfinished = {
        "state": {"type": {"any_": _NOT_FINAL}},
        "flow_run_id": {"any_": [str(flow_run_id)]},
    }
    with get_client(sync_client=True) as client:
        for task_run in client.request(
            "POST", "/task_runs/filter", json={"task_runs": unfinished}
        ).json():
            client.set_task_run_state(UUID(task_run["id"]), Crashed(message=message), force=True)


def _poll(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(polling_pause(_POLL_SECONDS, elsewhere=2.0))
    return True
