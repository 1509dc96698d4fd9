"""How many workers this machine can take, and what each may use."""

import contextlib
import os
from pathlib import Path

import psutil

GIGABYTE = 2**30
_TYPICAL_WORKER_BYTES = 2 * GIGABYTE
_MEMORY_SHARE = 0.75
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    free = min(psutil.virtual_memory().available, _total_memory())
    return max(1, min(cores or 1, free // _TYPICAL_WORKER_BYTES))


def default_memory_limit() -> int:
    return int(_total_memory() * _MEMORY_SHARE)


def _total_memory() -> int:
    total = psutil.virtual_memory().total
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total
