"""The flows' Prefect deployments."""

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Schedule
from prefect.types.entrypoint import EntrypointType

from opgap.artifacts.runs.owner import Owner
from opgap.artifacts.store.local import Store
from opgap.configs.errors import ConfigError, suggest
from opgap.configs.hunt import HuntRequest
from opgap.configs.loading import Request
from opgap.flows.hunt import hunt_flow
from opgap.flows.starting import start_afresh
from opgap.flows.sweep import sweep_flow
from opgap.tasks.compat.prefect_runner import ask_only_for

_MANUAL = "started by hand"
_NEEDS = "A run stays Late until 'opgap schedule' or 'opgap ui' runs where its files are."


@dataclass(frozen=True)
class Nightly:
    """A sweep file on a schedule."""

    file: str
    cron: str
    timezone: str
    work_pool: str | None = None
    strict: bool = False
    junit: str | None = None
    hunt_minutes: float | None = None
    """With these, it is a hunt on the file's targets."""

    def deployment(self, store: Store) -> RunnerDeployment:
        """Checks the sweep and the schedule, and needs no server."""
        flow: Flow[..., Any] = sweep_flow if self.hunt_minutes is None else hunt_flow
        parameters: dict[str, Any] = {
            "sweep_file": self.file,
            "folder": str(Path.cwd()),
            "store": store.location,
        }
        if self.hunt_minutes is None:
            sweep = start_afresh(store, Request(file=self.file)).sweep
            parameters |= {"strict": self.strict, "junit": self.junit}
        else:
            parameters |= {"minutes": self.hunt_minutes}
            sweep = HuntRequest(**parameters).load()
        return _deployment(
            flow,
            sweep.name,
            ("sweep_file", "models", "targets", "baseline", "minutes", "seed"),
            description=None if self.work_pool else _NEEDS,
            version=Owner.this_process().model_dump_json(exclude={"namespace"}),
            schedules=[self._schedule()],
            parameters=parameters,
            work_pool_name=self.work_pool,
            # Stopping an earlier `opgap schedule` paused it.
            paused=False,
            # A night that runs long delays the next, and does not share the machine with it.
            concurrency_limit=ConcurrencyLimitConfig(
                limit=1, collision_strategy=ConcurrencyLimitStrategy.ENQUEUE
            ),
        )

    def require_work_pool(self) -> None:
        with get_client(sync_client=True) as client:
            try:
                client.read_work_pool(str(self.work_pool))
            except ObjectNotFound:
                hint = suggest(
                    str(self.work_pool), (pool.name for pool in client.read_work_pools())
                )
                raise ConfigError(
                    f"There is no work pool '{self.work_pool}'. {hint} To create one:"
                    " prefect work-pool create NAME --type process"
                ) from None

    def _schedule(self) -> Schedule:
        zones = {zone.lower(): zone for zone in available_timezones() | {"UTC"}}
        if self.timezone.lower() not in zones:
            hint = suggest(self.timezone, sorted(zones.values()))
            raise ConfigError(f"--timezone: unknown time zone '{self.timezone}'. {hint}")
        try:
            return Cron(self.cron, timezone=zones[self.timezone.lower()])
        except ValueError:
            raise ConfigError(
                f"--cron: '{self.cron}' is no cron expression. Write minute, hour, day, month and"
                " weekday, as in '0 2 * * *' for 02:00 every night."
            ) from None


def refuse_to_replace_another(deployment: RunnerDeployment) -> None:
    """Two sweep files with one name would take turns at overwriting each other's schedule."""

    def subject(parameters: dict[str, Any]) -> Path:
        return Path(parameters.get("folder", ""), parameters.get("sweep_file", "")).resolve()

    with get_client(sync_client=True) as client, contextlib.suppress(ObjectNotFound):
        existing = client.read_deployment_by_name(deployment.full_name)
        if not existing.paused and subject(existing.parameters) != subject(deployment.parameters):
            raise ConfigError(
                f"The deployment '{deployment.name}' already runs {subject(existing.parameters)}."
                " Give this sweep another 'name:', or pause that deployment to replace it."
            )


def manual_deployment(flow: Flow[..., Any] = sweep_flow) -> RunnerDeployment:
    """Holds the runs that are started by hand, as Prefect's UI can retry only a deployment's."""
    asked = "sweep_file", "models", "targets", "minutes", "folder", "store"
    description = f"Runs that were started by hand. {_NEEDS}"
    return _deployment(flow, _MANUAL, asked, description=description)


def _deployment(
    flow: Flow[..., Any], name: str, asked: Collection[str], **options: Any
) -> RunnerDeployment:
    # Prefect refuses these characters, and takes a name that ends in .py for a path.
    allowed = re.sub(r"[/%&><]|\.(?=py$)", "_", name)
    deployment = RunnerDeployment.from_flow(
        flow, allowed, entrypoint_type=EntrypointType.MODULE_PATH, **options
    )
    ask_only_for(deployment, asked)
    return deployment
