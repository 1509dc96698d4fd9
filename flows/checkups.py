"""Tries every backend, each in a worker of its own."""

import pickle
from concurrent.futures import ThreadPoolExecutor

from opgap.artifacts.results import Checkup
from opgap.configs.targets import BACKENDS
from opgap.tasks.workers.messages import Limits
from opgap.tasks.workers.pool import POOL

_LIMITS = Limits(seconds=300, memory_bytes=None)


def check_backends() -> list[Checkup]:
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(_check, BACKENDS))


def _check(backend: str) -> Checkup:
    target = BACKENDS[backend].model_validate({"backend": backend})
    reply = POOL.run("opgap.tasks.checkup:check_backend", (target,), _LIMITS)
    if reply.result is None:
        return Checkup(backend=backend, mend=reply.failure)
    checkup: Checkup = pickle.loads(reply.result)
    return checkup
