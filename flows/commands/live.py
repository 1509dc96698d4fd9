"""Checks a model that lives in this process. It needs workers, and no Prefect server."""

import atexit
import functools
import re
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any

from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.runs.folder import Header, RunFolder
from opgap.artifacts.runs.progress import Progress, report_cell
from opgap.artifacts.store.local import Store
from opgap.artifacts.store.opening import open_store
from opgap.configs.errors import ConfigError
from opgap.configs.loading import Request
from opgap.configs.sweep import Sweep
from opgap.flows.cell import tasks_of
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.driver import Task, drive
from opgap.tasks.stages.execute.timing import timed
from opgap.tasks.stages.pool import POOL
from opgap.tasks.stages.work import Work


def check_live(
    module: Any, inputs: Any, target: str | Mapping[str, Any], limit_db: float | None
) -> CellReport:
    sweep, store = _sweep_of(module, target, limit_db), _temporary_store()
    POOL.start()
    # Only now, so that these imports overlap the workers'.
    from opgap.tasks.stages.export.live import export_live

    run, (cell,) = RunFolder.create(store, Header(request=Request(), sweep=sweep)), sweep.cells()
    export = Task("export", lambda work: export_live(work, module, inputs))
    try:
        work = Work(RunContext.of(run, sweep), "export", (cell,), Progress())
        return report_cell(store, cell, timed(drive(work, [export, *tasks_of(cell)])))
    finally:
        POOL.cancel(run.id)


def _sweep_of(module: Any, target: str | Mapping[str, Any], limit_db: float | None) -> Sweep:
    name = re.sub(r"\W", "_", type(module).__name__).strip("_")
    model = {"source": f"{type(module).__module__}:{name}", "name": name}
    fields = {"name": name, "models": [model], "targets": [target], "min_sqnr_db": limit_db}
    sweep = Request().validated(Sweep, {key: it for key, it in fields.items() if it is not None})
    if sweep.targets[0].lowered_by:
        raise ConfigError("A recipe or a program needs a model's source. Use opgap.run_sweep.")
    return sweep


@functools.cache
def _temporary_store() -> Store:
    folder = tempfile.mkdtemp(prefix="opgap-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    store = open_store(folder)
    store.prepare()
    return store
