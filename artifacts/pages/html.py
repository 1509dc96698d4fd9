"""A run as one HTML file that needs nothing else. Its scripts draw it from the data made here."""

import contextlib
import dataclasses
import json
import math
import shlex
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

from opgap.artifacts.formats import StoreError
from opgap.artifacts.history.baselines import History
from opgap.artifacts.pages.assets import assets, template
from opgap.artifacts.pages.operators import CellGraph, Strings, earlier_data, operator_data, rounded
from opgap.artifacts.report import call_wording, change_wording, cost_wording, sections, wording
from opgap.artifacts.report.blocks import Block
from opgap.artifacts.report.costs import Costs
from opgap.artifacts.report.metrics import MetricReport
from opgap.artifacts.report.schema import CellReport, Report
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import GapRow
from opgap.configs.dims import size_text
from opgap.configs.errors import NotFoundError

_SCRIPTS = "place.js", "charts.js", "operator.js", "graph.js", "compare.js", "report.js"
_MOST_COSTS = 10
_GAP_OF_CAUSE = {"quantization": "quantization", "overflow": "accumulated"}
_MOST_SKETCHES, _LEAST_FOR_A_CELL = 30_000, 20
_CREDIT = "// The layout is dagre, as Netron has it. MIT licence; © Chris Pettitt, © Lutz Roeder."


def render_html(report: Report, history: History) -> str:
    strings, room = Strings(), max(_MOST_SKETCHES // len(report.cells), _LEAST_FOR_A_CELL)
    cells = [
        _cell_data(cell, history) | _inside_data(cell, history, strings, room)
        for cell in report.cells
    ]
    return render_page(report, {"cells": cells, "strings": list(strings)})


def render_page(report: Report, data: dict[str, Any]) -> str:
    return template("report.html").render(
        report=report,
        wording=wording,
        environments=sections.environments(report),
        change_wording=change_wording,
        costs_text=cost_wording.costs_text,
        models=dict.fromkeys(cell.model for cell in report.cells),
        targets=dict.fromkeys(cell.target for cell in report.cells),
        index_of={(cell.model, cell.target): i for i, cell in enumerate(report.cells)},
        style=assets("page.css", "report.css"),
        script="\n".join([_CREDIT, _layout_library(), assets(*_SCRIPTS)]),
        # With no "<" left in it, nothing in the data can end its script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _layout_library() -> str:
    """Without its comments and indentation, which are half of it."""
    lines = map(str.strip, (files("netron") / "dagre.js").read_text("utf-8").splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("//"))


def _inside_data(cell: CellReport, history: History, strings: Strings, room: int) -> dict[str, Any]:
    """In a report of very many operators, only a cell's worst have room for their sketches."""
    run, graph = history.run, CellGraph.read(history.run, cell.name)
    data: dict[str, Any] = {"costs": None, "earlier": None}
    ms: dict[int, float] = {}
    with contextlib.suppress(NotFoundError, StoreError):
        costs, every = run.costs(cell.name), run.operator_rows(cell.name)
        data["costs"], ms = _cost_data(cell, costs, every), costs.operator_ms
        if baseline := history.baseline_of(cell):
            data["earlier"] = earlier_data(graph, every, baseline)
    worst = {it.debug_handle for it in sorted(graph.rows, key=lambda it: it.own_sqnr_db)[:room]}
    sketches = [it for it in run.pictures(cell.name).by_operator if it.debug_handle in worst]
    return data | {"operators": operator_data(graph, sketches, ms, strings)}


def _cell_data(cell: CellReport, history: History) -> dict[str, Any]:
    pictures = dict(enumerate(history.run.pictures(cell.name).by_culprit)) if cell.culprits else {}
    layers, trend = cell.generation.layers if cell.generation else (), history.trend(cell)
    return {
        "name": cell.name,
        # A script's programs share its name, and may be of different models.
        "model": f"{cell.model} {cell.fingerprint and cell.fingerprint.graph}",
        "target": cell.target,
        "hasCalls": cell.has_sequences,
        "firstGap": _GAP_OF_CAUSE.get(cell.culprits[0].cause, "local") if cell.culprits else None,
        "tone": wording.tone(cell),
        "limit": cell.limit_db,
        "told": _plain(sections.whole_cell(cell, in_full=True)),
        "commands": _commands(cell, history.run),
        "front": [
            [it.program_bytes, it.figure, it.passes, it.is_lowered, it.what]
            for it in (cell.cure.front if cell.cure else ())
            if it.figure is not None and math.isfinite(it.figure)
        ],
        "culprits": [
            {
                "handles": culprit.handles,
                "sample": culprit.sample,
                "picture": picture.model_dump() if (picture := pictures.get(rank)) else None,
            }
            for rank, culprit in enumerate(cell.culprits)
        ],
        "sizes": [
            [size_text(size.dims), size.verdict, rounded(size.sqnr_db), size.problem]
            for size in cell.sizes
        ],
        "byStep": [
            [step.name, "gap" if step.lost_them else "pass", rounded(step.sqnr_db), None]
            for step in cell.steps
        ],
        "layers": [
            [it.name, it.harm_kl, f"KL {wording.kl_text(it.harm_kl)}"]
            for it in sorted(layers, key=lambda it: (len(it.name), it.name))
            if it.harm_kl is not None and math.isfinite(it.harm_kl)
        ],
        "calls": [
            [f"{call.call} {call.method}", call.verdict, rounded(call.sqnr_db), None]
            for call in ([] if cell.generation else call_wording.calls_shown(cell))
        ],
        "trend": [_night_data(it) for it in trend],
        "metrics": [_metric_data(it, [night[0] for night in trend]) for it in cell.metrics],
    }


def _night_data(runs: Sequence[tuple[str, CellReport]]) -> list[Any]:
    first, *retries = ([run, it.verdict, rounded(it.sqnr_db)] for run, it in runs)
    return [*first, None, [it for it in retries[-1:] if it[1:] != first[1:]]]


def _plain(blocks: Iterable[Block]) -> list[dict[str, Any]]:
    return [*map(dataclasses.asdict, blocks)]


def _commands(cell: CellReport, run: StoredRun) -> list[list[str]]:
    """What to do next, each with its purpose."""

    def command(name: str, *words: str) -> str:
        store = run.folder.store.location
        return shlex.join(["opgap", name, run.report.run, *words, "--store", store])

    fix = ["To search for a program that passes", command("fix", "--cell", cell.name)]
    repro = ["For a small script that shows the fault without opgap", command("repro", cell.name)]
    rerun = ["To repeat only what failed", command("rerun")]
    return [
        *[fix] * bool(cell.verdict in ("gap", "error") and cell.files.handles and not cell.cure),
        *[repro] * bool(cell.culprits),
        *[rerun] * (cell.verdict in ("error", "not_run")),
    ]


def _cost_data(cell: CellReport, costs: Costs, operators: Sequence[GapRow]) -> dict[str, Any]:
    times = {f"delegate {number}": ms for number, ms in sorted(costs.partition_ms.items())}
    on_cpu = (costs.total_ms or 0) - sum(times.values())
    times |= {"cpu": on_cpu} if on_cpu > 1e-9 else {}
    if len(times) > _MOST_COSTS:
        times = dict(sorted(times.items(), key=lambda it: -it[1]))
    return {
        "partitions": [
            [name, ms, cost_wording.timed_text(ms, costs, " ms")] for name, ms in times.items()
        ],
        "told": _plain(cost_wording.sections(cell, costs, operators, _MOST_COSTS, in_full=True)),
        "fallbacks": [it.handles for it in costs.fallbacks],
    }


def _metric_data(metric: MetricReport, trend: Sequence[tuple[str, CellReport]]) -> dict[str, Any]:
    runs = [
        [run, it.device, it.holds]
        for run, then in trend
        for it in then.metrics
        if it.name == metric.name and it.device is not None and math.isfinite(it.device)
    ]
    is_finite = metric.reference is not None and math.isfinite(metric.reference)
    return {"name": metric.name, "reference": metric.reference if is_finite else None, "runs": runs}
