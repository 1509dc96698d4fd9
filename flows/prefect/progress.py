"""Talks to the Prefect server beside a run, so that no stage ever waits for it."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.objects import StateType
from prefect.exceptions import ObjectNotFound

from opgap.flows.observer import Observer
from opgap.flows.prefect.recording import polling_pause
from opgap.tasks.stages.pool import POOL

_EVERY_SECONDS = 2.0
_PATIENCE_SECONDS = 5.0
# The last two follow a pause, if it is resumed at once.
_STOPPED = {StateType[it] for it in ("CANCELLING", "CANCELLED", "PAUSED", "SCHEDULED", "PENDING")}


class ProgressReporter(Observer):
    """Shows the run's progress, and ends its jobs once someone has cancelled or paused it."""

    def __init__(self, flow_run_id: UUID, percent: Callable[[], int] | None = None) -> None:
        """Without `percent`, it counts the stages that are done."""
        super().__init__()
        self._percent = percent or (lambda: self.percent)
        self._flow_run_id, self._has_ended = flow_run_id, threading.Event()
        self._artifact_id: UUID | None = None
        self._shown: int | None = None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        # Without the flow's settings, Prefect would start a server of its own for the thread.
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=[self._work], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._has_ended.set()
            thread.join(_PATIENCE_SECONDS)

    def _work(self) -> None:
        with (
            # The last is how Prefect's client ends, if the run gives up on the server meanwhile.
            contextlib.suppress(httpx.HTTPError, RuntimeError, AssertionError),
            get_client(sync_client=True) as client,
        ):
            is_last, pause = False, polling_pause(_EVERY_SECONDS, elsewhere=5.0)
            while not is_last:
                is_last = self._has_ended.wait(0 if self._shown is None else pause)
                with contextlib.suppress(httpx.HTTPError, ObjectNotFound):
                    self._show_progress(client)
                    state = client.read_flow_run(self._flow_run_id).state_type
                    if state in _STOPPED and self.run:
                        POOL.cancel(self.run.id)

    def _show_progress(self, client: SyncPrefectClient) -> None:
        before, self._shown = self._shown, self._percent()
        if self._artifact_id is None:
            artifact = ArtifactCreate(
                type="progress",
                data=self._shown,
                description="Done",
                flow_run_id=self._flow_run_id,
            )
            self._artifact_id = client.create_artifact(artifact).id
        elif self._shown != before:
            client.update_artifact(self._artifact_id, ArtifactUpdate(data=self._shown))
