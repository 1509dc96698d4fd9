"""Chooses which of the scheduled flow runs this process carries out."""

import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path
from uuid import UUID

from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.client.schemas.objects import DeploymentStatus, FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.runner import Runner
from prefect.states import Cancelled
from pydantic import ValidationError
from typing_extensions import Self

from opgap.artifacts.runs.folder import RUN_ID
from opgap.artifacts.runs.owner import Owner
from opgap.flows.prefect.recording import host_tag, polling_pause
from opgap.tasks.compat.prefect_runner import take_runs_from

_POLL_SECONDS = 2.0
_MISSED = "It was missed, and a later night is due."
_TAKEN_OVER = (
    "The schedule of '{}' is on, and its 'opgap schedule' has ended. Its nights run here, for as"
    " long as this command does."
)
_UNSERVED = "The schedule of '{}' is on, and nothing runs it. Start its 'opgap schedule' again."


class NightRunner(Runner):
    """Besides its own deployments, it serves those of the flows that nothing else does."""

    def __init__(
        self,
        client: PrefectClient,
        own: Sequence[UUID],
        flows: Sequence[str],
        warn: Callable[[str], None],
    ) -> None:
        pause = polling_pause(_POLL_SECONDS, elsewhere=10.0)
        super().__init__(name="opgap", query_seconds=pause, limit=None, pause_on_shutdown=False)
        self.own, self._asking, self._warn = own, client, warn
        self._flows, self._announced = FlowFilter(name=FlowFilterName(any_=[*flows])), set[UUID]()

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        take_runs_from(self, self._due)
        return self

    async def _due(self) -> list[FlowRun]:
        client, now = self._asking, datetime.now(timezone.utc)
        found = await client.read_deployments(flow_filter=self._flows)
        here = [
            it
            for it in found
            if it.id not in self.own and not it.work_pool_name and _is_here(it.parameters)
        ]
        left = [*filter(_is_left_alone, here)]
        for it in here:
            is_on = it.schedules and not it.paused and it.id not in self._announced
            if is_on and (
                it in left or (it.status == DeploymentStatus.NOT_READY and not _owner_here(it))
            ):
                self._announced.add(it.id)
                self._warn((_TAKEN_OVER if it in left else _UNSERVED).format(it.name))
        scheduled = await client.get_scheduled_flow_runs_for_deployments(
            [*self.own, *(it.id for it in left)], now + timedelta(seconds=self.query_seconds)
        )
        runs = [it for it in scheduled if it.deployment_id in self.own or _is_from_here(it)]
        missed = [*_missed(runs, now)]
        for run in missed:
            await client.set_flow_run_state(
                run.id, Cancelled(name="Skipped", message=_MISSED), True
            )
        return [it for it in runs if it not in missed]


def _is_left_alone(deployment: DeploymentResponse) -> bool:
    if deployment.paused or not deployment.schedules:
        return True
    return bool((owner := _owner_here(deployment)) and not owner.is_alive())


def _owner_here(deployment: DeploymentResponse) -> Owner | None:
    """A schedule's version names the process that serves it."""
    try:
        owner = Owner.model_validate_json(deployment.version or "")
    except ValidationError:
        return None
    return owner if owner.host == socket.gethostname() else None


def _is_from_here(run: FlowRun) -> bool:
    """Two machines may have the same paths, and a container has another name each time."""
    earlier, store = RUN_ID.search(run.name), Path(run.parameters.get("store") or "")
    is_foreign = any(it.startswith("host:") and it != host_tag() for it in run.tags)
    if earlier and is_foreign and store.is_absolute():
        return any(store.glob(f"*/{earlier[0]}"))
    return _is_here(run.parameters)


def _is_here(parameters: dict[str, str]) -> bool:
    """A server may be shared by machines, and a run's files are on one of them."""
    places = (parameters.get(name) or "." for name in ("folder", "store"))
    return all(Path(it).is_dir() for it in places if Path(it).is_absolute())


def _missed(runs: Sequence[FlowRun], now: datetime) -> Iterator[FlowRun]:
    """Of a schedule's nights that are overdue, all but the last."""
    overdue: dict[UUID | None, list[tuple[datetime, FlowRun]]] = defaultdict(list)
    for run in runs:
        if (
            run.auto_scheduled
            and not run.run_count
            and (due := run.expected_start_time or now) < now
        ):
            overdue[run.deployment_id].append((due, run))
    for nights in overdue.values():
        yield from (run for _, run in sorted(nights, key=lambda it: it[0])[:-1])
