"""Serves Prefect's API on a socket that it inherits.

Standard input is a socket too. One byte on it says that the server is ready, and the server exits
when it closes.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from opgap.flows.prefect.loopback import is_loopback
from opgap.tasks.workers.lifetime import die_with_parent

STOP = signal.SIGUSR1


def only_for_this_machine(app: Any) -> Any:
    """A web page could point its own name at this address, or post a form to it, and start runs."""
    from starlette.responses import PlainTextResponse

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = {name: it.decode("latin-1") for name, it in scope.get("headers", ())}
        host = headers.get(b"host", "")
        is_own = headers.get(b"origin", f"http://{host}").partition("://")[2] == host
        if scope["type"] == "lifespan" or (is_own and is_loopback(_name_in(host))):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse("Only this machine may ask.", 403)(scope, receive, send)

    return guarded


def _name_in(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def serve(listener: socket.socket) -> None:
    # Start-up creates many objects and little garbage.
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            signal.signal(STOP, lambda *_: setattr(self, "should_exit", True))
            yield

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            gc.freeze()
            gc.enable()
            if self.started:
                os.write(0, b"r")

    # Or Prefect would search all that was imported for garbage.
    gc.freeze()
    config = uvicorn.Config(
        only_for_this_machine(create_app(final=True)),
        log_level="warning",
        timeout_graceful_shutdown=2,
    )
    Server(config).run([listener])


if __name__ == "__main__":
    # systemd signals every process at once, and the run has still to record its end.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    with die_with_parent(0):
        serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
