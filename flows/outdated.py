"""Finds the stored results that were made before their environment changed."""

import contextlib
import uuid
from collections.abc import Sequence

from opgap.artifacts.report.schema import Stage
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import Progress
from opgap.configs.errors import ConfigError, Unavailable
from opgap.configs.sweep import Cell
from opgap.tasks.stages.context import SEARCH_LOG
from opgap.tasks.workers.environments import toolchain_of


def first_outdated_stages(results: Sequence[tuple[Cell, Progress]]) -> list[Stage | None]:
    now = uuid.uuid4().hex
    return [_first_outdated(cell, progress, now) for cell, progress in results]


def require_unchanged(run: RunFolder, results: Sequence[tuple[Cell, Progress]]) -> None:
    for (cell, _), stage in zip(results, first_outdated_stages(results), strict=True):
        if stage:
            raise ConfigError(
                f"The environment of {cell.name} has changed since that run. Repeat it first:"
                f" opgap rerun {run.id}"
            )


def _first_outdated(cell: Cell, progress: Progress, now: str) -> Stage | None:
    # A stage that needs an environment says why it cannot be had.
    with contextlib.suppress(Unavailable):
        if exported := progress.export:
            found = toolchain_of(cell.environment, now, SEARCH_LOG.info)
            # A run of an earlier opgap has only the versions.
            versions = exported.fingerprint.versions if exported.fingerprint else {}
            is_same = all(versions.get(name, it) == it for name, it in found.versions.items())
            build = progress.environment and progress.environment.build
            if not is_same or build not in (None, found.digest):
                return "export"
        if progress.execute and progress.runtime and cell.runtime:
            found = toolchain_of(cell.runtime, now, SEARCH_LOG.info)
            return None if progress.runtime.build == found.digest else "execute"
    return None
