"""Serves Prefect's API on a socket that it inherits.

Standard input is a socket too. One byte on it says that the server is ready, and the server exits
when it closes.
"""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator

from opgap.flows.prefect.guards import asking_again, ending_subscriptions, only_for_this_machine
from opgap.tasks.workers.lifetime import die_with_parent

STOP = signal.SIGUSR1


def serve(listener: socket.socket) -> None:
    # Start-up creates many objects and little garbage.
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app

    is_stopping = asyncio.Event()

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            asyncio.get_running_loop().add_signal_handler(STOP, is_stopping.set)
            yield

        async def main_loop(self) -> None:
            ticking = asyncio.create_task(super().main_loop())
            await is_stopping.wait()
            ticking.cancel()

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            gc.freeze()
            gc.enable()
            if self.started:
                os.write(0, b"r")

    # Or Prefect would search all that was imported for garbage.
    gc.freeze()
    app = ending_subscriptions(asking_again(create_app(final=True)), is_stopping)
    config = uvicorn.Config(
        only_for_this_machine(app), log_level="warning", timeout_graceful_shutdown=2
    )
    Server(config).run([listener])


if __name__ == "__main__":
    # systemd signals every process at once, and the run has still to record its end.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    with die_with_parent(0):
        serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
