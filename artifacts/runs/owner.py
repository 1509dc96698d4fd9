"""The process that a run's flow ran in, and whether it still lives."""

import os
import socket
from pathlib import Path

import psutil

from opgap.artifacts.formats import Record

_CLOCK_SLACK_SECONDS = 60


class Owner(Record):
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


def _namespace() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None
