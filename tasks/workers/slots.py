"""Decides when a job may start: there has to be a core for it, and memory."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

from opgap.tasks.workers.resources import free_memory


class Slots:
    """Jobs start in the order in which they ask. One alone always starts, whatever it needs."""

    def __init__(self, count: int, read_free_bytes: Callable[[], int] = free_memory) -> None:
        self._count, self._read_free_bytes = count, read_free_bytes
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._running: list[int] = []
        self._room, self._is_reserved = 0, False

    @contextlib.contextmanager
    def hold(self, needed_bytes: int, alone: bool = False) -> Iterator[None]:
        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            try:
                self._changed.wait_for(
                    lambda: self._waiting[0] is ticket and self._fits(needed_bytes, alone)
                )
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
            if not self._running:
                self._room = self._read_free_bytes()
            self._running.append(needed_bytes)
            self._is_reserved = alone
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(needed_bytes)
                self._changed.notify_all()

    def _fits(self, needed_bytes: int, alone: bool) -> bool:
        if alone or self._is_reserved or not self._running:
            return not self._running
        # Jobs that have just started will still grow, and other programs may have grown too.
        room = min(self._room - sum(self._running), self._read_free_bytes())
        return len(self._running) < self._count and needed_bytes <= room
