"""Runs a sweep or a hunt from this process, with what it needs started and stopped around it."""

import contextlib
import gc
import logging
import pkgutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opgap.artifacts.hunts.folder import Hunt, HuntFolder
from opgap.artifacts.runs.folder import RUNS, RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.configs.errors import ConfigError, Unavailable
from opgap.configs.hunt import HuntRequest
from opgap.configs.sweep import Sweep
from opgap.flows.head_start import gains_by_a_head_start, head_start
from opgap.flows.observer import OBSERVER, Observer
from opgap.flows.starting import Launch
from opgap.tasks.stages.context import SEARCH_LOG
from opgap.tasks.stages.pool import POOL, hub_libraries
from opgap.tasks.workers.environments import toolchain_of
from opgap.tasks.workers.resources import default_worker_count


def launch(options: Launch, observer: Observer, is_last: bool = False) -> RunFolder:
    """If it `is_last` in this process, the workers may be made to suit it alone."""
    store = open_store(options.store)
    # The flow reads the sweep itself. This is to refuse a bad one before anything starts.
    start = options.start(store, is_dry=True)
    imports = hub_libraries(start.sweep) if is_last and not start.parent else ()
    if (junit := options.junit) and Path(junit).is_dir():
        raise ConfigError(
            f"--junit: '{junit}' is a folder. Give a file, such as {junit}/opgap.xml."
        )
    parent = {"fix" if options.fix else "rerun": start.parent.id} if start.parent else {}
    store.prepare()
    with contextlib.ExitStack() as stack:
        if is_early := gains_by_a_head_start(start):
            observer.run = stack.enter_context(head_start(store, start, is_last))
        # The script and Prefect take a core each, and the workers are needed only after both.
        if not is_early or default_worker_count() > 2:
            warms_up = not (is_early or imports or store.names(RUNS))
            _start_workers(start.sweep, imports, warms_up)
        _run_flow("sweep", {**options.parameters(), "store": store.location, **parent}, observer)
    assert observer.run is not None
    return observer.run


def launch_hunt(request: HuntRequest, observer: Observer) -> Hunt:
    sweep, store = request.load(), open_store(request.store)
    store.prepare()
    _start_workers(sweep, (), warms_up=True)
    _run_flow("hunt", {**request.model_dump(mode="json"), "store": store.location}, observer)
    assert isinstance(observer.run, HuntFolder)
    result = observer.run.result()
    assert result is not None
    return result


def _start_workers(sweep: Sweep, imports: Sequence[str], warms_up: bool) -> None:
    """To warm up pays where there is nothing to reuse, as a core is free while Prefect starts."""
    for environment in {it.environment for it in sweep.cells() if not it.environment.packages}:
        # Each cell says why an environment cannot be had.
        with contextlib.suppress(Unavailable):
            toolchain = toolchain_of(environment, uuid.uuid4().hex, SEARCH_LOG.info)
            starter = POOL.start(*imports, toolchain=toolchain)
            if warms_up:
                starter.warm_up()


def _run_flow(name: str, parameters: dict[str, Any], observer: Observer) -> None:
    # Only now, so that Prefect's imports overlap the workers'.
    with _uncollected():
        from opgap.flows.commands.manual_run import run_here

        flow = pkgutil.resolve_name(f"opgap.flows.{name}:{name}_flow")
    token = OBSERVER.set(observer)
    try:
        with prefect_logs_off_the_terminal():
            run_here(parameters, flow)
    finally:
        OBSERVER.reset(token)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Imports create many objects and little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def prefect_logs_off_the_terminal() -> Iterator[None]:
    """They still reach the server, through handlers of their own."""
    logger, silence = logging.getLogger("prefect"), logging.NullHandler()
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(silence)
    try:
        yield
    finally:
        logger.removeHandler(silence)
        logger.propagate = propagated
