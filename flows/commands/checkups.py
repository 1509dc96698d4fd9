"""Tries every backend, each in a worker of its own."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from pydantic import ValidationError

from opgap.artifacts.records import Checkup
from opgap.configs.backends import entry_points, target_of
from opgap.configs.errors import Unavailable
from opgap.tasks.stages.pool import POOL, InWorker
from opgap.tasks.workers.messages import Limits
from opgap.tasks.workers.toolchain import Toolchain

if TYPE_CHECKING:
    from opgap.tasks.stages import checkup as job
else:
    job = InWorker("opgap.tasks.stages.checkup")

_LIMITS = Limits(seconds=300, memory_bytes=None)


def check_backends(toolchain: Toolchain) -> list[Checkup]:
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(partial(_check, toolchain), entry_points()))


def _check(toolchain: Toolchain, backend: str) -> Checkup:
    try:
        target = target_of(backend)
    except (Unavailable, ValidationError) as error:
        return Checkup(backend=backend, remedy=str(error))
    reply, _ = POOL.run(str(job.check_backend), (target,), _LIMITS, toolchain=toolchain)
    found = (
        pickle.loads(reply.result)
        if reply.result
        else Checkup(backend=backend, remedy=reply.failure)
    )
    return Checkup(
        **dict(found) | {"targets": [f"{backend}-{it.name}" for it in target.precisions]}
    )
