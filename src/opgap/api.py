"""The Python API: run a sweep, check a model, open a run, load a tensor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy.typing as npt
import pyarrow as pa

from opgap.artifacts.report.schema import CellReport, Report
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.store.opening import open_store
from opgap.artifacts.tables.parquet import read_table
from opgap.configs.backends import DEFAULT_TARGET
from opgap.configs.methods import Model
from opgap.flows.commands.launch import launch
from opgap.flows.observer import Observer
from opgap.flows.starting import Launch

__all__ = ["Model", "Run", "check", "open_run", "run_sweep"]

Paths = str | Path | Sequence[str | Path]


class Run:
    """A stored run. Get one from `run_sweep` or `open_run`. A cell is named MODEL/TARGET."""

    def __init__(self, folder: RunFolder) -> None:
        self._stored = StoredRun(folder)

    def __repr__(self) -> str:
        return f"<opgap.Run {self.id}: {len(self.cells)} cells>"

    @property
    def id(self) -> str:
        return self.report.run

    @property
    def report(self) -> Report:
        """What `--json` prints, with the same fields as attributes."""
        return self._stored.report

    @property
    def cells(self) -> tuple[CellReport, ...]:
        return self.report.cells

    @property
    def ok(self) -> bool:
        """The run finished, and `opgap run` would exit with 0."""
        return self.report.finished is not None and not self.report.fails()

    def cell(self, name: str) -> CellReport:
        return self._stored.cell(name)

    def gaps(self, cell: str) -> pa.Table:
        """The cell's gap table."""
        return read_table(self._stored.file(cell, "gaps"))

    def tensor(
        self,
        cell: str,
        handle: int,
        *,
        side: Literal["device", "reference"] = "device",
        sample: int = 0,
        call: int = 0,
        output_index: int = 0,
        dequantize: bool = True,
    ) -> npt.NDArray[Any]:
        """An operator's output, or the state after a write, on the device or in the float model."""
        row = self._stored.tensor(cell, handle, side, sample, output_index, call)
        return row.to_numpy(dequantize)


def run_sweep(
    sweep: str | Path | None = None,
    *,
    models: str | Sequence[str] = (),
    targets: str | Sequence[str] = (),
    inputs: Paths = (),
    calibration: Paths = (),
    store: str | Path | None = None,
    python: str | Path | None = None,
) -> Run:
    """Does what `opgap run` does, silently. A gap or an error is a result, not an exception."""
    lists = {"models": models, "targets": targets, "inputs": inputs, "calibration": calibration}
    options = Launch.of(
        sweep_file=sweep and str(sweep),
        store=store and str(store),
        python=python and str(python),
        **{name: _as_texts(it) for name, it in lists.items()},
    )
    return Run(launch(options, Observer()))


def check(
    module: Any,
    inputs: Any = None,
    *,
    target: str | Mapping[str, Any] = DEFAULT_TARGET,
    min_sqnr_db: float | None = None,
) -> CellReport:
    """Lowers and runs a live module, or a `Model` with its own inputs, with no server.

    `target` is written as in a sweep file. A gap or an error is a result, not an exception. The
    cell's files last as long as this process.
    """
    from opgap.flows.commands.live import check_live

    return check_live(module, inputs, target, min_sqnr_db)


def open_run(run: str | None = None, *, store: str | Path | None = None) -> Run:
    """By its id, or the start or end of one. By default, the latest."""
    return Run(RunFolder.find(open_store(store), run))


def _as_texts(value: Paths) -> tuple[str, ...]:
    return (str(value),) if isinstance(value, str | Path) else tuple(map(str, value))
