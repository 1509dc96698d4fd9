"""Runs a sweep from this process, with whatever it needs started and stopped around it."""

import contextlib
import gc
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opgap.artifacts.runs.folder import RUNS, RunFolder
from opgap.artifacts.store.local import Store
from opgap.configs.errors import ConfigError
from opgap.configs.loading import Request
from opgap.flows.scheduling.observer import OBSERVER, Observer
from opgap.flows.scheduling.starting import Fix, Rerun, start_afresh
from opgap.tasks.stages.pool import POOL, hub_libraries


def launch_sweep(
    store: Store,
    observer: Observer,
    request: Request,
    strict: bool = False,
    junit: str | None = None,
    is_last: bool = False,
) -> RunFolder:
    """If it `is_last` in this process, the workers may be made to suit it alone."""
    # The flow reads the sweep itself. This is to refuse a bad one before anything starts.
    sweep = start_afresh(store, request).sweep
    imports = hub_libraries(sweep) if is_last else ()
    parameters = request.model_dump(mode="json", exclude={"file"}) | {"sweep_file": request.file}
    return _launch(store, observer, junit, imports, strict=strict, **parameters)


def launch_rerun(
    rerun: Rerun, observer: Observer, strict: bool = False, junit: str | None = None
) -> RunFolder:
    rerun.forced_cells()
    filters = {"models": [*rerun.models], "targets": [*rerun.targets], "cells": [*rerun.cells]}
    return _launch(
        rerun.parent.store,
        observer,
        rerun=rerun.parent.id,
        from_stage=rerun.from_stage,
        folder=str(Path.cwd()),
        strict=strict,
        junit=junit,
        **filters,
    )


def launch_fix(fix: Fix, observer: Observer) -> RunFolder:
    fix.bad_cells()
    chosen = {"fix": fix.parent.id, "cells": [*fix.cells], "search_s": fix.seconds}
    return _launch(
        fix.parent.store,
        observer,
        None,
        (),
        folder=str(Path.cwd()),
        max_bytes=fix.max_bytes,
        **chosen,
    )


def _launch(
    store: Store,
    observer: Observer,
    junit: str | None,
    imports: Sequence[str] = (),
    **parameters: Any,
) -> RunFolder:
    if junit and Path(junit).is_dir():
        raise ConfigError(
            f"--junit: '{junit}' is a folder. Give a file, such as {junit}/opgap.xml."
        )
    store.prepare()
    POOL.start(*imports)
    if not (imports or store.names(RUNS)):
        # It has nothing to reuse, and a core is free while Prefect starts.
        POOL.warm_up()
    # Only now, so that Prefect's imports overlap the workers'.
    with _uncollected():
        from opgap.flows.deployments.manual_run import run_here

    given = {name: value for name, value in {**parameters, "junit": junit}.items() if value}
    token = OBSERVER.set(observer)
    try:
        with prefect_logs_off_the_terminal():
            run_here({"store": store.location, **given})
    finally:
        OBSERVER.reset(token)
    assert observer.run is not None
    return observer.run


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
