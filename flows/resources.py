"""How many workers a sweep gets, and what each may use."""

import contextlib
import os
from pathlib import Path

import psutil

from opgap.configs.sweep import Sweep
from opgap.tasks.workers.messages import Limits

_GB = 2**30
_TYPICAL_WORKER_BYTES = 2 * _GB
_MEMORY_SHARE = 0.75
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def worker_count(sweep: Sweep) -> int:
    if sweep.workers:
        return sweep.workers
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    free = min(psutil.virtual_memory().available, _total_memory())
    return max(1, min(cores, free // _TYPICAL_WORKER_BYTES))


def worker_limits(sweep: Sweep) -> Limits:
    memory = sweep.memory_gb * _GB if sweep.memory_gb else _total_memory() * _MEMORY_SHARE
    return Limits(seconds=sweep.timeout_s, memory_bytes=int(memory))


def _total_memory() -> int:
    total = psutil.virtual_memory().total
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total
