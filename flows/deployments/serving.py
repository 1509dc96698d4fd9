"""Keeps Prefect's UI, the reports and the deployments available until the user stops them."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from prefect.runner import Runner
from prefect.settings import get_current_settings

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.local import Store
from opgap.flows.deployments.definitions import (
    Nightly,
    manual_deployment,
    refuse_to_replace_another,
)
from opgap.flows.servers.recording import close_if_abandoned
from opgap.flows.servers.report_server import serving_reports
from opgap.flows.servers.server import prefect_server
from opgap.tasks.workers.lifetime import bind_descendants

DEFAULT_PORT = 4200
_POLL_SECONDS = 2.0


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
        runner = Runner(name="opgap", query_seconds=_POLL_SECONDS, limit=None)
        if deployment:
            refuse_to_replace_another(deployment)
        if nightly and deployment and has_pool:
            nightly.require_work_pool()
            deployment.apply()
        elif deployment:
            runner.add_deployment(deployment)
        settings = get_current_settings()
        ui_url = str(settings.ui_url or settings.api.url).removesuffix("/api")
        serving = Serving(ui_url, str(settings.api.url), will_wait)
        if not will_wait:
            on_ready(serving)
            return
        runner.add_deployment(manual_deployment())
        bind_descendants()
        for run in RunFolder.all(store):
            close_if_abandoned(run)
        with (
            serving_reports(store, warn),
            contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError),
        ):
            on_ready(serving)
            asyncio.run(runner.start())
