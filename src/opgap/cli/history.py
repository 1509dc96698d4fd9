"""`opgap show --history`."""

from typing import Any

from opgap.artifacts.history import wording
from opgap.artifacts.history.nights import Attempt, CellHistory, SweepHistory, read_history
from opgap.artifacts.report.blocks import Block, Section, Text
from opgap.artifacts.store.local import Store
from opgap.cli.view import View
from opgap.configs.errors import NotFoundError, suggest


def history_view(store: Store, sweep: str | None, cell: str | None) -> View:
    history = read_history(store)
    sweeps = [it for it in history.sweeps if sweep in (None, it.name)]
    if not sweeps:
        raise NotFoundError("No night has ended yet. Try again when the run has.")
    chosen = [(it, own) for it in sweeps for own in wording.cells_shown(it)]
    blocks: list[Block] = [*map(wording.of_sweep, sweeps)]
    if cell:
        every = [(it, own) for it in sweeps for own in it.cells]
        if not (chosen := [it for it in every if it[1].name.lower() == cell.lower()]):
            hint = suggest(cell, (own.name for _, own in every))
            raise NotFoundError(f"No night has the cell '{cell}'. {hint}")
        blocks = [
            Section(f"{own.name} in {it.name}", wording.of_cell(own, wording.NIGHTS_SHOWN))
            for it, own in chosen
        ]
    blocks += [Text(wording.unreadable_text(history), "warning")] * bool(history.unreadable)
    return View({"cells": [_cell_data(*it) for it in chosen]}, blocks)


def _cell_data(sweep: SweepHistory, cell: CellHistory) -> dict[str, Any]:
    def result(attempt: Attempt) -> dict[str, Any]:
        return {"run": attempt.run.run, "verdict": attempt.cell.verdict, "text": attempt.cell.text}

    nights = [*cell.nights.values()][-wording.NIGHTS_SHOWN :]
    return {
        "sweep": sweep.name,
        "cell": cell.name,
        "verdict": cell.now.cell.verdict,
        "fails_since": cell.breaking and cell.breaking.run.run,
        "changed": cell.breaking and cell.breaking.cell.changed,
        "nights": [result(it.first) | {"retries": [*map(result, it.retries)]} for it in nights],
    }
