"""This process's workers, which stay warm from one sweep to the next."""

import atexit
import contextvars
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from opgap.configs.backends import installed_backends
from opgap.configs.sources import Source, SourceKind
from opgap.configs.sweep import Sweep
from opgap.tasks.stages.failure import ResultT
from opgap.tasks.workers.pool import WorkerPool

_LIBRARIES = {
    SourceKind.TIMM: ("timm",),
    SourceKind.TORCHVISION: ("torchvision.models",),
    SourceKind.HF: ("transformers:PreTrainedModel", "transformers:AutoTokenizer"),
}


def hub_libraries(sweep: Sweep) -> list[str]:
    """What several jobs would import. None beside a user's model, which may set them up."""
    jobs = Counter[SourceKind]()
    for model in sweep.models:
        # Besides its export, the job that generates needs the tokenizer.
        jobs[Source.parse(model.source).kind] += 2 if model.generate else 1
    if not jobs.keys() <= _LIBRARIES.keys():
        return []
    return [name for kind in sorted(jobs) if jobs[kind] > 1 for name in _LIBRARIES[kind]]


def _default_environment() -> dict[str, str]:
    backends = installed_backends().values()
    return {name: value for it in backends for name, value in it.default_environment.items()}


def script_environment() -> dict[str, str]:
    """A user's script gets their own, without the limits on threads that a worker has."""
    return {**_default_environment(), "DO_NOT_TRACK": "1", **os.environ}


POOL = WorkerPool("opgap.tasks.stages.warm_up", _default_environment)
atexit.register(POOL.close)


def start_beside(
    threads: ThreadPoolExecutor, function: Callable[..., ResultT], *arguments: Any
) -> Future[ResultT]:
    """With the task's context, without which Prefect drops the thread's logs."""
    return threads.submit(contextvars.copy_context().run, function, *arguments)


class InWorker:
    """Stands for a module of jobs, which imports torch. Each attribute is a job's name there."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, function: str) -> str:
        if function.startswith("_"):
            raise AttributeError(function)
        return f"{self._module}:{function}"
