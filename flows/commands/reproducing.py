"""Makes a repro for one cell of a stored run. It needs workers, and no Prefect server."""

from dataclasses import replace
from pathlib import Path

from opgap.artifacts.report.schema import CellReport, Culprit
from opgap.artifacts.runs.progress import entries_in
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.store.local import DamagedEntry, Stored
from opgap.configs.errors import ConfigError
from opgap.configs.sweep import SEARCH_SECONDS
from opgap.flows.outdated import require_unchanged
from opgap.flows.starting import require_replay
from opgap.tasks.searches.repro.making import Repro, make_repro
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.work import Work


def reproduce(run: StoredRun, name: str, rank: int, folder: Path, is_private: bool) -> Repro:
    culprit = _chosen_culprit(run.cell(name), rank)
    require_replay(run.folder, run.index_of(name))
    sweep, index = run.folder.header().sweep, run.index_of(name)
    cell = sweep.cells()[index]
    require_unchanged(run.folder, [(cell, run.folder.progress(index))])
    _require_intact(run, index)
    # The script runs on this machine, with the backend's own steps and nothing of opgap's.
    cell = replace(cell, target=run.folder.progress(index).resolve(cell).backend.as_stock())
    context = replace(
        RunContext.of(run.folder, sweep), search_seconds=sweep.search_s or SEARCH_SECONDS
    )
    return make_repro(
        Work(context, "gap", (cell,), run.folder.progress(index)), culprit, folder, is_private
    )


def _require_intact(run: StoredRun, index: int) -> None:
    """The programs that it is cut from, since a stage maps their tensors without a check."""
    store, progress = run.folder.store, run.folder.progress(index)
    programs = entries_in((progress.export, progress.handles, progress.partition))
    for entry in dict.fromkeys(it.entry for it in programs):
        if not store.find(entry, Stored):
            raise DamagedEntry(f"{store.uri(entry)} was damaged. 'opgap rerun' builds it again.")


def _chosen_culprit(cell: CellReport, rank: int) -> Culprit | None:
    if cell.verdict not in ("gap", "error"):
        raise ConfigError(f"{cell.name} is {cell.verdict}, so there is nothing to reproduce.")
    if rank > max(len(cell.culprits), 1):
        raise ConfigError(f"{cell.name} has {len(cell.culprits)} culprit(s). Lower --culprit.")
    culprit = cell.culprits[rank - 1] if cell.culprits else None
    if not cell.files.handles or (culprit and culprit.cause == "export"):
        raise ConfigError(
            f"{cell.name} goes wrong in torch.export, before any backend. A repro needs the"
            " model's own code: call torch.export.export() on it, and compare with eager."
        )
    return culprit
