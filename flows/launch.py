"""Runs a sweep from this process, with whatever it needs started and stopped around it."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opgap.artifacts.runs import RunFolder
from opgap.artifacts.store import Store
from opgap.configs.loading import find_sweep_file, load_sweep
from opgap.flows.observer import OBSERVER, Observer
from opgap.tasks.workers.pool import POOL


def launch_sweep(
    store: Store,
    observer: Observer,
    sweep_file: str | Path | None,
    models: list[str],
    targets: list[str],
    inputs: list[str],
    calibration: list[str],
    strict: bool = False,
) -> RunFolder:
    # The flow reads the sweep itself. This is to refuse a bad one before anything starts.
    load_sweep(sweep_file, models, targets, inputs, calibration)
    file = None if sweep_file is None else str(find_sweep_file(sweep_file))
    chosen = {"models": models, "targets": targets, "inputs": inputs, "calibration": calibration}
    return _launch(store, observer, sweep_file=file, strict=strict, **chosen)


def _launch(store: Store, observer: Observer, **parameters: Any) -> RunFolder:
    store.prepare()
    POOL.start()
    # Only now, so that Prefect's imports overlap the workers'.
    from opgap.flows.server import prefect_server
    from opgap.flows.sweep import sweep_flow

    token = OBSERVER.set(observer)
    try:
        with _prefect_logs_off_the_terminal(), prefect_server():
            state = sweep_flow(store=store.location, **parameters, return_state=True)
    finally:
        OBSERVER.reset(token)
    if observer.run is None or observer.run.report().finished is None:
        state.result()
    assert observer.run is not None
    return observer.run


@contextlib.contextmanager
def _prefect_logs_off_the_terminal() -> Iterator[None]:
    """They still reach the server, through handlers of their own."""
    logger, silence = logging.getLogger("prefect"), logging.NullHandler()
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(silence)
    try:
        yield
    finally:
        logger.removeHandler(silence)
        logger.propagate = propagated
