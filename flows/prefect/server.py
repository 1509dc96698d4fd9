"""The Prefect server that a sweep reports to: the configured one, or else opgap's own."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import httpx
from filelock import FileLock
from prefect.client.orchestration import get_client
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_UI_URL,
    get_current_settings,
    temporary_settings,
)

from opgap.configs.errors import OpgapError
from opgap.flows.prefect import server_process
from opgap.flows.prefect.loopback import LOOPBACK
from opgap.flows.prefect.recording import flush_clients

_STOP_SECONDS = 5.0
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
    "PREFECT_SERVER_EVENTS_CAUSAL_ORDERING": "opgap.flows.prefect.event_order",
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
}


class ServerError(OpgapError):
    """No Prefect server is to be had."""


@contextlib.contextmanager
def prefect_server(ports: Sequence[int] = (0,), with_ui: bool = False) -> Iterator[None]:
    """Points Prefect's clients at a working server. Its own takes the first free port."""
    if url := get_current_settings().api.url:
        _require_healthy(url)
        _require_access(url)
        yield
        return
    with (
        _embedded_server(ports, with_ui) as origin,
        temporary_settings({PREFECT_API_URL: f"{origin}/api", PREFECT_UI_URL: origin}),
    ):
        try:
            _require_access(origin)
            yield
        finally:
            flush_clients()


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


def _require_access(url: str) -> None:
    """Its health is open to anyone."""
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except httpx.HTTPStatusError as error:
        if error.response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise ServerError(
                f"The Prefect server at {url} refuses your credentials. Set PREFECT_API_AUTH_STRING"
                " to its user:password, or for Prefect Cloud set PREFECT_API_KEY."
            ) from None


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
        server = _Process(listener, _server_environment(origin, with_ui), home)
        stack.callback(server.stop)
        server.start()
        threading.Thread(target=server.keep_going, daemon=True).start()
        yield origin


class _Process:
    """If it dies, another takes over its socket, and clients only have to wait."""

    def __init__(self, listener: socket.socket, environment: dict[str, str], home: Path) -> None:
        self._listener, self._environment, self._home = listener, environment, home
        self._lock, self._is_stopped = threading.Lock(), False
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        # Two servers that migrate one new database at once both fail.
        with FileLock(self._home / "opgap-server.lock"), tempfile.TemporaryFile() as log:
            with self._lock:
                if self._is_stopped:
                    return
                self._lifeline, theirs = socket.socketpair()
                number = self._listener.fileno()
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-m", server_process.__name__, str(number)],
                        stdin=theirs.fileno(),
                        stdout=log,
                        stderr=subprocess.STDOUT,
                        pass_fds=[number],
                        env=self._environment,
                        # Ctrl-C must not reach it before the run's last states have.
                        start_new_session=True,
                    )
            if not self._lifeline.recv(1):
                raise ServerError(
                    f"Prefect's server did not start, with PREFECT_HOME={self._home}:\n"
                    f"{_end_of(log)}"
                )

    def keep_going(self) -> None:
        with contextlib.suppress(ServerError, OSError):
            while self._process and not self._is_stopped:
                self._process.wait()
                self._lifeline.close()
                self.start()
        # Clients are then refused, and do not wait.
        self._listener.close()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
        if self._process:
            self._process.send_signal(server_process.STOP)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
            self._process.kill()
            self._process.wait()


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


def _end_of(log: IO[bytes]) -> str:
    log.seek(0)
    return "\n".join(log.read().decode(errors="replace").splitlines()[-_LOG_END_LINES:])
