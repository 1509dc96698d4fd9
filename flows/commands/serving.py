"""Keeps Prefect's UI, the reports and the deployments available until the user stops them."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.runner import Runner
from prefect.settings import get_current_settings

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.local import Store
from opgap.flows.commands.deployments import (
    Nightly,
    manual_deployment,
    refuse_to_replace_another,
)
from opgap.flows.hunt import hunt_flow
from opgap.flows.prefect.recording import close_if_abandoned
from opgap.flows.prefect.report_server import serving_reports
from opgap.flows.prefect.server import prefect_server
from opgap.flows.sweep import sweep_flow
from opgap.tasks.compat.prefect_runner import served_deployments
from opgap.tasks.workers.lifetime import bind_descendants

DEFAULT_PORT = 4200
_POLL_SECONDS = 2.0
_STOP_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Serving:
    ui_url: str
    api_url: str
    will_wait: bool


def serve(
    store: Store,
    port: int | None,
    nightly: Nightly | None,
    on_ready: Callable[[Serving], None],
    warn: Callable[[str], None],
) -> None:
    """Returns at once only if a configured server and a work pool can do without this process."""
    deployment = nightly.deployment(store) if nightly else None
    has_pool = bool(nightly and nightly.work_pool)
    will_wait = not (has_pool and get_current_settings().api.url)
    with prefect_server((DEFAULT_PORT, 0) if port is None else (port,), with_ui=True):
        runner = Runner(
            name="opgap", query_seconds=_POLL_SECONDS, limit=None, pause_on_shutdown=False
        )
        if deployment:
            refuse_to_replace_another(deployment)
        if nightly and deployment and has_pool:
            nightly.require_work_pool()
            deployment.apply()
        own: list[Any] = [runner.add_deployment(deployment)] if deployment and not has_pool else []
        settings = get_current_settings()
        ui_url = str(settings.ui_url or settings.api.url).removesuffix("/api")
        serving = Serving(ui_url, str(settings.api.url), will_wait)
        if not will_wait:
            on_ready(serving)
            return
        for flow in (sweep_flow, hunt_flow):
            runner.add_deployment(manual_deployment(flow))
        bind_descendants()
        for run in RunFolder.all(store):
            close_if_abandoned(run)
        with (
            serving_reports(store, warn),
            contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError),
        ):
            on_ready(serving)
            asyncio.run(_run(runner, own))


async def _run(runner: Runner, scheduled: list[UUID]) -> None:
    # Prefect's runner stops in good order on SIGTERM alone.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
    minding = asyncio.create_task(_mind_stopped_schedules(runner))
    running = asyncio.create_task(runner.start())
    try:
        while not (runner.stopping or running.done()):
            await asyncio.sleep(_STOP_POLL_SECONDS)
    finally:
        # First, since a night that is going may take longer to stop than this process has.
        async with get_client() as client:
            for deployment_id in scheduled:
                await client.pause_deployment(deployment_id)
        minding.cancel()
    await running


async def _mind_stopped_schedules(runner: Runner) -> None:
    """Nothing else would take a Retry of one of their nights."""
    served: set[UUID] = served_deployments(runner)
    own, ours = {*served}, FlowFilter(name=FlowFilterName(any_=[sweep_flow.name, hunt_flow.name]))
    async with get_client() as client:
        while True:
            with contextlib.suppress(httpx.HTTPError):
                found = await client.read_deployments(flow_filter=ours)
                stopped = (it for it in found if it.paused and not it.work_pool_name)
                here = {
                    it.id
                    for it in stopped
                    if (folder := it.parameters.get("folder")) and Path(folder).is_dir()
                }
                served.intersection_update(own)
                served.update(here)
            await asyncio.sleep(_POLL_SECONDS)
