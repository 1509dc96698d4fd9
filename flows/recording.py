"""Waits until the Prefect server has stored what a flow run did."""

import time
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import TERMINAL_STATES
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

_PATIENCE_SECONDS = 20.0
_POLL_SECONDS = 0.1


def flush_clients() -> None:
    """Sends the queued events and logs. Left until exit, they would find the server gone."""
    EventsWorker.drain_all(timeout=_PATIENCE_SECONDS, at_exit=False)
    APILogWorker.drain_all(timeout=_PATIENCE_SECONDS, at_exit=False)


def wait_for_task_runs(flow_run_id: UUID, expected: int) -> bool:
    """Task states travel as events, which the server writes in batches. False on a time-out."""
    query = {"flow_runs": {"id": {"any_": [str(flow_run_id)]}}}
    ended = {
        **query,
        "task_runs": {"state": {"type": {"any_": [state.value for state in TERMINAL_STATES]}}},
    }
    deadline, recorded = time.monotonic() + _PATIENCE_SECONDS, 0
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            count = client.request("POST", "/task_runs/count", json=ended).json()
            if count >= expected:
                return True
            if count > recorded:
                deadline, recorded = time.monotonic() + _PATIENCE_SECONDS, count
            time.sleep(_POLL_SECONDS)
    return False
