"""How many workers this machine can take, and what each may use."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import psutil

GIGABYTE = 2**30
# Beyond what a worker shares with the fork server. The model zoo's largest jobs stay below this.
_LEAST_JOB_BYTES = GIGABYTE // 2
_COPIES_OF_WEIGHTS = 4
_UNKNOWN_JOB_BYTES = 2 * GIGABYTE
_MEMORY_SHARE = 0.75
_CGROUP = Path("/sys/fs/cgroup")
# The files with a container's limit and its use, in cgroup v2 and v1.
_CONTAINER_MEMORY = (
    ("memory.max", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat"),
)
# Not the page cache, which the kernel gives back.
_IN_USE = re.compile(r"^(?:anon|total_rss) (\d+)$", re.MULTILINE)


def default_worker_count() -> int:
    return max(1, min(usable_cores(), free_memory() // _LEAST_JOB_BYTES))


def expected_job_bytes(weight_bytes: int | None) -> int:
    """None before the model has been loaded."""
    if weight_bytes is None:
        return _UNKNOWN_JOB_BYTES
    return _LEAST_JOB_BYTES + _COPIES_OF_WEIGHTS * weight_bytes


def default_memory_limit() -> int:
    limits = (limit for limit, _ in _container_memory())
    return int(min([psutil.virtual_memory().total, *limits]) * _MEMORY_SHARE)


def own_bytes(process: psutil.Process) -> int:
    """Without mapped files, such as weights, which the kernel can drop. Only Linux tells those."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def free_memory() -> int:
    spare = (limit - used for limit, used in _container_memory())
    return min([psutil.virtual_memory().available, *spare])


def _container_memory() -> list[tuple[int, int]]:
    found = []
    for limit, statistics in _CONTAINER_MEMORY:
        with contextlib.suppress(OSError, ValueError):
            most = int((_CGROUP / limit).read_text())
            found.append((most, sum(map(int, _IN_USE.findall((_CGROUP / statistics).read_text())))))
    return found


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A container sees all of its host's cores, and may use only its quota.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return min(cores or 1, -(-quota // period))
    return cores or 1


def peak_bytes_in(usage: Any) -> int:
    """Of what `getrusage` or `wait4` gives."""
    return int(usage.ru_maxrss) * (1 if sys.platform == "darwin" else 1024)
