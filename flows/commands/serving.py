"""Keeps Prefect's UI, the reports and the deployments available until the user stops them."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from prefect.client.orchestration import get_client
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
from opgap.flows.prefect.report_server import history_link, serving_reports
from opgap.flows.prefect.runner import NightRunner
from opgap.flows.prefect.server import prefect_server
from opgap.flows.sweep import sweep_flow
from opgap.tasks.workers.lifetime import bind_descendants

DEFAULT_PORT = 4200
_STOP_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Serving:
    ui_url: str
    api_url: str
    history_url: str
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
        if deployment:
            refuse_to_replace_another(deployment)
        if nightly and deployment and has_pool:
            nightly.require_work_pool()
            deployment.apply()
        own: list[Any] = [deployment.apply()] if deployment and not has_pool else []
        settings = get_current_settings()
        ui_url = str(settings.ui_url or settings.api.url).removesuffix("/api")
        serving = Serving(ui_url, str(settings.api.url), history_link(), will_wait)
        if not will_wait:
            on_ready(serving)
            return
        for flow in (sweep_flow, hunt_flow):
            manual_deployment(flow).apply()
        bind_descendants()
        for run in RunFolder.all(store):
            close_if_abandoned(run)
        with (
            serving_reports(store, warn),
            contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError),
        ):
            on_ready(serving)
            asyncio.run(_run(own, warn))


async def _run(own: list[UUID], warn: Callable[[str], None]) -> None:
    # Prefect's runner stops in good order on SIGTERM alone.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
    async with get_client() as client:
        runner = NightRunner(client, own, [sweep_flow.name, hunt_flow.name], warn)
        running = asyncio.create_task(runner.start())
        try:
            while not (runner.stopping or running.done()):
                await asyncio.sleep(_STOP_POLL_SECONDS)
        finally:
            # First, since a night that is going may take longer to stop than this process has.
            for deployment_id in own:
                await client.pause_deployment(deployment_id)
        await running
