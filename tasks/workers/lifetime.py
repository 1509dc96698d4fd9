"""Ties a helper process to the one that started it, even if that one is killed outright."""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Iterator

_CHECK_SECONDS = 0.1
_SERVER_PID = "OPGAP_SERVING_PID"


@contextlib.contextmanager
def die_with_parent(channel: int) -> Iterator[None]:
    """Exits at once if the other end of `channel` closes. No thread is left afterwards."""
    done, ending = os.pipe()

    def watch() -> None:
        poller = select.poll()
        poller.register(channel, select.POLLHUP)
        poller.register(done, select.POLLIN)
        while not (ready := dict(poller.poll())):
            pass  # On macOS, data on the channel may end the wait.
        if channel in ready:
            os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        os.write(ending, b".")
        watcher.join()
        os.close(done)
        os.close(ending)


def bind_descendants() -> None:
    """Marks this process as the one that `die_with_server` waits for, in those that it starts."""
    os.environ[_SERVER_PID] = str(os.getpid())


def die_with_server() -> None:
    """For a process that Prefect's runner starts, and that therefore has no channel to watch."""
    pid = int(os.environ.pop(_SERVER_PID, 0))

    def watch() -> None:
        while os.getppid() == pid:
            time.sleep(_CHECK_SECONDS)
        os._exit(1)

    if pid == os.getppid():
        threading.Thread(target=watch, daemon=True).start()
        # The terminal's signals reach the server too, which then stops this process in good order.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
