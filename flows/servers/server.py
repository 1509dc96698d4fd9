"""The Prefect server that a sweep reports to: the configured one, or else opgap's own."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

from filelock import FileLock
from prefect.client.orchestration import get_client
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_UI_URL,
    get_current_settings,
    temporary_settings,
)

from opgap.configs.errors import OpgapError
from opgap.flows.servers.recording import flush_clients

LOOPBACK = "127.0.0.1"
_STOP_SECONDS = 15.0
_LOG_END_LINES = 6
_SERVER_SETTINGS = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    # Five seconds by default. Prefect rounds it down, so anything under 1 would spin on a core.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",
    # In memory, a killed server would forget a night's lease, and its slot would stay taken.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
        "prefect.server.concurrency.lease_storage.filesystem"
    ),
    # Several runs may share the database, each with a server of its own.
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
}


class ServerError(OpgapError):
    """No Prefect server is to be had."""


@contextlib.contextmanager
def prefect_server(ports: Sequence[int] = (0,), with_ui: bool = False) -> Iterator[None]:
    """Points Prefect's clients at a working server. Its own takes the first free port."""
    if url := get_current_settings().api.url:
        _require_healthy(url)
        yield
        return
    with (
        _embedded_server(ports, with_ui) as origin,
        temporary_settings({PREFECT_API_URL: f"{origin}/api", PREFECT_UI_URL: origin}),
    ):
        try:
            yield
        finally:
            flush_clients()


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _listen(ports: Sequence[int]) -> socket.socket:
    for port in ports[:-1]:
        with contextlib.suppress(OSError):
            return socket.create_server((LOOPBACK, port))
    return socket.create_server((LOOPBACK, ports[-1]))


def _require_healthy(url: str) -> None:
    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
    if error is not None:
        raise ServerError(
            f"The Prefect server at {url} does not answer: {error}. Start it, or unset"
            " PREFECT_API_URL (also in your Prefect profile) and opgap will start its own."
        )


@contextlib.contextmanager
def _embedded_server(ports: Sequence[int], with_ui: bool) -> Iterator[str]:
    """Not Prefect's temporary server, which drops task runs and gives up on a busy machine."""
    home = get_current_settings().home
    _bypass_proxies()
    with contextlib.ExitStack() as stack:
        try:
            home.mkdir(parents=True, exist_ok=True)
            listener = stack.enter_context(_listen(ports))
        except OSError as error:
            raise ServerError(f"Cannot start a Prefect server: {error}") from None
        origin = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        log = stack.enter_context(tempfile.TemporaryFile())
        lifeline, theirs = socket.socketpair()
        stack.enter_context(lifeline)
        # Two servers that migrate one new database at once both fail.
        with FileLock(home / "opgap-server.lock"):
            with theirs, listener:
                process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        "opgap.flows.servers.server_process",
                        str(listener.fileno()),
                    ],
                    stdin=theirs.fileno(),
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    pass_fds=[listener.fileno()],
                    env=_server_environment(origin, with_ui),
                    # Ctrl-C must not reach it before the run's last states have.
                    start_new_session=True,
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
            if not lifeline.recv(1):
                raise ServerError(
                    f"Prefect's server did not start, with PREFECT_HOME={home}:\n{_end_of(log)}"
                )
        stack.callback(_stop, process)
        yield origin


def _server_environment(origin: str, with_ui: bool) -> dict[str, str]:
    return {
        **_SERVER_SETTINGS,
        # By default any web page that the user visits may call the server.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
        **os.environ,
        **get_current_settings().to_environment_variables(exclude_unset=True),
        "PREFECT_SERVER_UI_ENABLED": str(with_ui),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_UI_URL": origin,
    }


def _bypass_proxies() -> None:
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if LOOPBACK not in exempt.split(","):
            os.environ["no_proxy"] = f"{exempt},{LOOPBACK}".lstrip(",")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)


def _end_of(log: IO[bytes]) -> str:
    log.seek(0)
    return "\n".join(log.read().decode(errors="replace").splitlines()[-_LOG_END_LINES:])
