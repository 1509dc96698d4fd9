"""A cell for Model Explorer: its graph, and each of its gaps as custom node data."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from opgap.artifacts.pages.operators import BROKEN, CellGraph, gap_figure
from opgap.artifacts.report import wording
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import GapRow
from opgap.configs.errors import NotFoundError

_GAPS = "local", "quantization", "accumulated"
_BROKEN_DB, _EXACT_DB = -200, 200
_COLOURS = (0, "#e5484d"), (10, "#ffb224"), (20, "#ffe9a8")
"""Each is for a figure up to so many dB above the cell's limit."""
_FINE = "#d3f1dc"


def write_overlay(run: StoredRun, name: str, folder: Path) -> list[Path]:
    """The graph comes first."""
    cell, graph = run.cell(name), CellGraph.read(run, name)
    if not graph.rows:
        raise NotFoundError(
            f"{cell.name} stopped before its operators were known, so there is nothing to draw."
        )
    methods: dict[str, dict[int, list[GapRow]]] = defaultdict(lambda: defaultdict(list))
    for row in graph.rows:
        methods[row.method][row.debug_handle].append(row)
    graphs = [
        {"id": method, "nodes": [_node(graph, rows[0]) for rows in own.values()]}
        for method, own in methods.items()
    ]
    files: dict[str, Any] = {"graph": {"label": cell.name, "graphs": graphs}}
    limits = [*((cell.limit_db + above, it) for above, it in _COLOURS), (_EXACT_DB, _FINE)]
    thresholds = [{"value": value, "bgColor": it, "textColor": "#000000"} for value, it in limits]
    for gap in _GAPS:
        results = {method: _results(own, gap) for method, own in methods.items()}
        if any(results.values()):
            files[f"{gap}_db"] = {
                method: {"results": own, "thresholds": thresholds}
                for method, own in results.items()
            }
    folder.mkdir(parents=True, exist_ok=True)
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return [folder / f"{stem}.json" for stem in files]


def _node(graph: CellGraph, row: GapRow) -> dict[str, Any]:
    facts = {
        "handle": str(row.debug_handle),
        "runs in": wording.operator_place(row),
        "why": graph.why_there(row),
        "source": wording.short_source(row.source),
        "not measured alone": row.reason,
    }
    return {
        "id": str(row.debug_handle),
        "label": wording.operator_name(row),
        "namespace": row.module.replace("/", "_").replace(".", "/"),
        "attrs": [{"key": key, "value": value} for key, value in facts.items() if value],
        "incomingEdges": [
            {"sourceNodeId": str(source), "sourceNodeOutputId": "0", "targetNodeInputId": str(at)}
            for at, source in enumerate(graph.inputs[row.debug_handle])
        ],
    }


def _results(operators: dict[int, list[GapRow]], gap: str) -> dict[str, dict[str, float]]:
    """Of each operator's worst output."""
    results = {}
    for handle, rows in operators.items():
        figures = [it for row in rows if (it := gap_figure(row, gap)) is not None]
        if figures:
            worst = min(_BROKEN_DB if it == BROKEN else float(it) for it in figures)
            results[str(handle)] = {"value": worst}
    return results
