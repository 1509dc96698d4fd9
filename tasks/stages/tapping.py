"""Builds a tapped program: when it is asked for, or before that in a fork of a lowering."""

import os
from collections.abc import Sequence
from pathlib import Path

from opgap.artifacts.records import Binary
from opgap.tasks.engine.lower import building
from opgap.tasks.graphs.forks import Fork
from opgap.tasks.stages.loading import backend_of, methods_to_lower, plan_of
from opgap.tasks.stages.stored_cell import StoredCell

_BEGUN: dict[tuple[None, int, int], tuple[Fork[Binary], Path]] = {}
"""By what `build_tapped` will be asked for."""


def begin_first_pass(stored: StoredCell, folder: Path) -> None:
    variant = None, stored.cell.tap_bytes, 0

    def quietly() -> Binary:
        """The log is the shipped program's. If this fails, a job with its own log says why."""
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        return _build(stored, folder, *variant)

    _BEGUN[variant] = Fork(quietly), folder


def build_tapped(
    stored: StoredCell, folder: Path, only: Sequence[str] | None, budget: int, number: int
) -> Binary:
    if only is not None or (only, budget, number) not in _BEGUN:
        return _build(stored, folder, only, budget, number)
    fork, begun = _BEGUN.pop((only, budget, number))
    binary = fork.result_or(_give_up)
    for file in begun.iterdir():
        file.rename(folder / file.name)
    return binary


def _give_up() -> Binary:
    raise ChildProcessError("The fork has failed. A fresh worker will try again.")


def _build(
    stored: StoredCell, folder: Path, only: Sequence[str] | None, budget: int, number: int
) -> Binary:
    backend, methods, wanted = (
        backend_of(stored, "tapped"),
        methods_to_lower(stored),
        {*(only or ())},
    )
    taps = building.all_taps(backend, methods, stored.placements())
    taps = {node: tap for node, tap in taps.items() if only is None or tap.name in wanted}
    tables = stored.operators(), plan_of(stored)
    return building.build_tapped(
        backend, methods, stored.exported, *tables, taps, folder, budget, number
    )
