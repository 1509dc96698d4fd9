"""Ties a helper process to the one that started it, even if that one is killed outright."""

import contextlib
import os
import select
import threading
from collections.abc import Iterator

_CHECK_MS = 100


@contextlib.contextmanager
def die_with_parent(channel: int) -> Iterator[None]:
    """Exits at once if the other end of `channel` closes. No thread is left afterwards."""
    done = threading.Event()

    def watch() -> None:
        poller = select.poll()
        poller.register(channel, select.POLLHUP)
        while not done.is_set():
            if poller.poll(_CHECK_MS):
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
