"""Serves Prefect's API on a socket that it inherits.

Standard input is a socket too. One byte on it says that the server is ready, and the server exits
when it closes.
"""

import gc
import os
import socket
import sys

from opgap.tasks.workers.lifetime import die_with_parent


def serve(listener: socket.socket) -> None:
    # Start-up creates many objects and little garbage.
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            gc.freeze()
            gc.enable()
            if self.started:
                os.write(0, b"r")

    config = uvicorn.Config(
        create_app(final=True), log_level="warning", timeout_graceful_shutdown=2
    )
    Server(config).run([listener])


if __name__ == "__main__":
    with die_with_parent(0):
        serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
