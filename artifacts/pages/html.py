"""A run as one HTML file that needs nothing else. report.js draws it from the data made here."""

import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from opgap.artifacts.formats import StoreError
from opgap.artifacts.history.baselines import History
from opgap.artifacts.report import call_wording, cost_wording, cure_wording, details, wording
from opgap.artifacts.report.metrics import MetricReport
from opgap.artifacts.report.schema import CellReport, Report
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import GapRow
from opgap.configs.dims import size_text
from opgap.configs.errors import NotFoundError

_FOLDER = Path(__file__).parent
_BROKEN = "NaN"
_MOST_COSTS = 10


def render_html(report: Report, history: History) -> str:
    strings: dict[str, int] = {}
    cells = [_cell_data(report, cell, history, strings) for cell in report.cells]
    return render_page(report, {"cells": cells, "strings": list(strings)})


def render_page(report: Report, data: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.from_string(_asset("report.html")).render(
        report=report,
        wording=wording,
        costs_text=cost_wording.costs_text,
        models=dict.fromkeys(cell.model for cell in report.cells),
        targets=dict.fromkeys(cell.target for cell in report.cells),
        index_of={(cell.model, cell.target): i for i, cell in enumerate(report.cells)},
        style=_asset("report.css"),
        script=_asset("charts.js") + _asset("report.js"),
        # With no "<" left in it, nothing in the data can end its script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def _cell_data(
    report: Report, cell: CellReport, history: History, strings: dict[str, int]
) -> dict[str, Any]:
    rows: Sequence[GapRow] = []
    with contextlib.suppress(NotFoundError, StoreError):
        rows = history.run.gap_rows(cell.name)
    has_methods = len({row.method for row in rows}) > 1
    pictures = dict(enumerate(history.run.pictures(cell.name))) if cell.culprits else {}
    return {
        "name": cell.name,
        "verdict": cell.verdict,
        "verdictText": wording.verdict_text(cell),
        "tone": wording.tone(cell),
        "limit": cell.limit_db,
        "problem": wording.whose_text(cell.error).rstrip(".")
        if cell.error
        else wording.problem_text(cell),
        "error": cell.error.model_dump() if cell.error else None,
        "facts": wording.facts_text(cell) if cell.files.gaps else "",
        "cure": cell.cure
        and {
            "headline": cure_wording.headline(cell, cell.cure),
            "changes": cell.cure.changes,
            "notes": cell.cure.notes,
            "front": cure_wording.front(cell, cell.cure),
            "points": [
                [it.program_bytes, it.figure, it.passes, it.is_lowered, it.what]
                for it in cell.cure.front
                if it.figure is not None and math.isfinite(it.figure)
            ],
            "figures": cure_wording.figures(cell, cell.cure),
            "proof": cure_wording.proof(cell, cell.cure),
            "sweep": cell.cure.sweep_lines,
            "script": cell.cure.script_lines,
        },
        "costs": _cost_data(history.run, cell),
        "notes": list(wording.notes(cell)),
        "culprits": [
            {
                "title": wording.culprit_text(culprit),
                "handles": culprit.handles,
                "cause": wording.cause_text(culprit),
                "source": wording.short_source(culprit.source),
                "finding": wording.finding_text(cell, culprit),
                "advice": culprit.advice,
                "sample": culprit.sample,
                "picture": picture.model_dump() if (picture := pictures.get(rank)) else None,
            }
            for rank, culprit in enumerate(cell.culprits)
        ],
        "sizes": [
            [size_text(size.dims), size.verdict, _rounded(size.sqnr_db), size.problem]
            for size in cell.sizes
        ],
        "steps": wording.steps_text(cell) if cell.steps else "",
        "lines": [*details.lines(cell)],
        "listings": [*details.listings(cell, in_full=True)],
        "calls": [
            [f"{call.call} {call.method}", call.verdict, _rounded(call.sqnr_db), None]
            for call in ([] if cell.generation else call_wording.telling_calls(cell))
        ],
        "trend": [[run, then.verdict, _rounded(then.sqnr_db)] for run, then in history.trend(cell)],
        "metrics": [_metric_data(it, history.trend(cell)) for it in cell.metrics],
        "operators": [
            _operator_data(row, strings, has_methods)
            for row in rows
            if row.is_compute or row.status == "measured"
        ],
    }


def _cost_data(run: StoredRun, cell: CellReport) -> dict[str, Any] | None:
    with contextlib.suppress(NotFoundError, StoreError):
        costs, operators = run.costs(cell.name), run.operator_rows(cell.name)
        ranked = costs.fallbacks[:_MOST_COSTS]
        return {
            "fallbacks": [cost_wording.fallback_lines(it, costs) for it in ranked],
            "listings": [*cost_wording.listings(costs, operators, _MOST_COSTS)],
        }
    return None


def _metric_data(metric: MetricReport, trend: Sequence[tuple[str, CellReport]]) -> dict[str, Any]:
    runs = [
        [run, it.device, it.holds]
        for run, then in trend
        for it in then.metrics
        if it.name == metric.name and it.device is not None and math.isfinite(it.device)
    ]
    is_finite = metric.reference is not None and math.isfinite(metric.reference)
    return {"name": metric.name, "reference": metric.reference if is_finite else None, "runs": runs}


def _operator_data(row: GapRow, strings: dict[str, int], has_methods: bool) -> list[Any]:
    """A list, with repeated text by number, since a report can hold thousands per cell."""
    names = wording.operator_name(row), wording.module_name(row, has_methods)
    texts = *names, wording.short_source(row.source), row.reason or ""
    is_measured = row.status == "measured"
    return [
        row.debug_handle,
        row.output_index,
        *(strings.setdefault(text, len(strings)) for text in texts),
        row.partition,
        _BROKEN if is_measured and row.local_sqnr_db is None else _rounded(row.local_sqnr_db),
        _rounded(row.quantization_sqnr_db),
        _BROKEN if row.accumulated_nonfinite_mismatches else _rounded(row.accumulated_sqnr_db),
        _rounded(row.effect_sqnr_db),
    ]


def _rounded(value: float | None) -> float | None:
    return round(value, 1) if value is not None and math.isfinite(value) else None
