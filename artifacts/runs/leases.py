"""How others know that a run is still being worked on."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil

from opgap.artifacts.formats import Record
from opgap.artifacts.store.local import Store

_RENEW_SECONDS = 10.0
# Long enough for a busy machine, and for clocks that differ a little.
_TERM = timedelta(minutes=2)
_CLOCK_SLACK_SECONDS = 60


class Owner(Record):
    """The process that a run's flow ran in."""

    host: str
    pid: int
    created: float
    namespace: str | None = None
    """Where that id means this process. Two containers can share a host name."""

    @classmethod
    def this_process(cls) -> "Owner":
        created = psutil.Process().create_time()
        return cls(
            host=socket.gethostname(), pid=os.getpid(), created=created, namespace=_namespace()
        )

    def is_alive(self) -> bool | None:
        """None for a process that this one cannot see."""
        if self.host != socket.gethostname() or self.namespace not in (None, _namespace()):
            return None
        try:
            process = psutil.Process(self.pid)
            # A process id is used again, and a corrected clock shifts every creation time.
            is_same = abs(process.create_time() - self.created) < _CLOCK_SLACK_SECONDS
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def renew(store: Store, lease: str) -> None:
    store.write(lease, datetime.now(UTC).isoformat().encode())


def is_held(store: Store, lease: str) -> bool | None:
    """None if there is no lease to go by."""
    try:
        renewed = datetime.fromisoformat((store.read(lease) or b"").decode())
    except ValueError:
        return None
    return datetime.now(UTC) - renewed < _TERM


@contextlib.contextmanager
def holding(store: Store, lease: str) -> Iterator[None]:
    released = threading.Event()

    def keep() -> None:
        while not released.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                renew(store, lease)

    threading.Thread(target=keep, daemon=True).start()
    try:
        yield
    finally:
        released.set()


def _namespace() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None
