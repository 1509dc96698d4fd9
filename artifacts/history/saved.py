"""A report outside any store: what `--json` prints, with enough to name the operator that moved."""

import contextlib
import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from typing_extensions import Self

from opgap.artifacts.formats import StoreError, require_known_format
from opgap.artifacts.report.schema import OperatorTable, Report
from opgap.artifacts.tables.rows import GapRow
from opgap.configs.errors import ConfigError, NotFoundError

# A line for each operator keeps the file small, and its changes readable in a pull request.
_COLUMNS = "handle,op,module,source,method,flags,group,own_db,accumulated_db,accumulated_mse"
_BROKEN = "nan"


class Results(Protocol):
    """A stored run, or a saved report."""

    @property
    def report(self) -> Report: ...

    def operator_rows(self, name: str) -> list[GapRow]: ...


@dataclass(frozen=True)
class SavedReport:
    report: Report

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        try:
            fields = json.loads(content)
            require_known_format(fields["format"], name)
            saved = cls(Report.model_validate(fields))
            for cell in saved.report.operator_tables:
                saved.operator_rows(cell)
        except StoreError as error:
            raise ConfigError(str(error)) from None
        except (ValueError, LookupError, TypeError, csv.Error):
            what = "is no report of a run" if content.strip() else "is empty"
            raise ConfigError(
                f"{name} {what}. Make one with 'opgap show --json > FILE', and do not send a run's"
                " output to the file that it is compared with."
            ) from None
        return saved

    def operator_rows(self, name: str) -> list[GapRow]:
        if (table := self.report.operator_tables.get(name)) is None:
            raise NotFoundError(f"The report has no operators of {name}.")
        return [_unpacked(row, table.sources) for row in csv.DictReader(table.lines)]


def operator_tables(run: Results) -> dict[str, OperatorTable]:
    tables = {}
    for cell in run.report.cells:
        with contextlib.suppress(NotFoundError, StoreError):
            tables[cell.name] = pack(run.operator_rows(cell.name))
    return tables


def pack(rows: Sequence[GapRow]) -> OperatorTable:
    sources: dict[str, int] = {}
    lines = [_COLUMNS]
    for row in rows:
        is_measured = row.status == "measured"
        marks = row.is_compute, row.delegated, row.beyond_rounding, row.writes
        fields = (
            row.debug_handle,
            row.op,
            row.module,
            sources.setdefault(row.source, len(sources)),
            row.method,
            "".join(letter for letter, is_set in zip("cdfw", marks, strict=True) if is_set),
            row.group_handle,
            _figure(row.own_sqnr_db) if is_measured else None,
            _figure(row.accumulated_sqnr_db) if is_measured else None,
            f"{row.accumulated_mse:.3g}" if row.accumulated_mse else None,
        )
        csv.writer(line := io.StringIO()).writerow(fields)
        lines.append(line.getvalue().removesuffix("\r\n"))
    return OperatorTable(sources=tuple(sources), lines=tuple(lines))


def _figure(value: float | None) -> str:
    return f"{value:.2f}" if value is not None and math.isfinite(value) else _BROKEN


def _unpacked(row: dict[str, str], sources: Sequence[str]) -> GapRow:
    figures = (row[it] for it in ("own_db", "accumulated_db", "accumulated_mse"))
    own, accumulated, mse = (None if it in ("", _BROKEN) else float(it) for it in figures)
    return GapRow(
        debug_handle=int(row["handle"]),
        output_index=0,
        op=row["op"],
        module=row["module"],
        position=0,
        source=sources[int(row["source"])],
        method=row["method"],
        is_compute="c" in row["flags"],
        delegated="d" in row["flags"],
        beyond_rounding="f" in row["flags"],
        writes="state" if "w" in row["flags"] else None,
        group_handle=int(row["group"]) if row["group"] else None,
        status="measured" if row["own_db"] else "fused" if row["group"] else "unmeasured",
        local_sqnr_db=own,
        accumulated_sqnr_db=accumulated,
        accumulated_mse=mse,
    )
