"""A cell's operators as the report's scripts take them: lists, with repeated text by number."""

import contextlib
import math
import re
import string
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from opgap.artifacts.formats import StoreError
from opgap.artifacts.history.changes import Side
from opgap.artifacts.history.matching import match_operators
from opgap.artifacts.records import Sketch
from opgap.artifacts.report import wording
from opgap.artifacts.report.costs import WITH_ITS_OPERATOR
from opgap.artifacts.report.groups import Groups
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.placement import Placement, place_operators
from opgap.artifacts.tables.rows import GapRow, HandleRow, PlanRow
from opgap.configs.errors import NotFoundError

BROKEN = "NaN"
_SPLITS = re.compile("split|chunk")
_LEVELS = string.digits + string.ascii_lowercase


class Strings(dict[str, int]):
    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]


@dataclass(frozen=True)
class CellGraph:
    """The operators that are worth drawing, and what each reads of the others."""

    rows: Sequence[GapRow]
    """Those that are drawn, and the views that hold their figures."""
    drawn: Collection[int]
    inputs: dict[int, dict[int, HandleRow]]
    """For each drawn operator that it reads, what it gets: that tensor, or a view of it."""
    groups: Groups
    nodes: dict[int | None, list[PlanRow]]

    @classmethod
    def read(cls, run: StoredRun, name: str) -> Self:
        every, table, nodes = list[GapRow](), list[HandleRow](), defaultdict(list)
        with contextlib.suppress(NotFoundError, StoreError):
            every, table = run.operator_rows(name), run.handle_rows(name)
            plan = run.plan_rows(name) if run.cell(name).files.plan else []
            for node in plan:
                nodes[node.debug_handle].append(node)
            every = every if run.cell(name).files.gaps else _as_planned(every, plan, table)
        drawn = {handle for culprit in run.cell(name).culprits for handle in culprit.handles}
        drawn |= {it.debug_handle for it in every if it.is_compute or it.writes}
        ends = {it.group_handle for it in every if it.is_compute}
        drawn |= {it.debug_handle for it in every if it.beyond_rounding} - ends
        drawn = drawn or {it.debug_handle for it in every if it.status == "measured"}
        rows = [it for it in every if it.debug_handle in drawn or it.debug_handle in ends]
        return cls(rows, drawn, _inputs(table, drawn), Groups(every), nodes)

    def why_there(self, row: GapRow) -> str:
        """Why it is delegated, or is not."""
        nodes = self.nodes.get(row.debug_handle, [])
        reasons = [wording.reason_text(it) for it in nodes if it.reason != WITH_ITS_OPERATOR]
        refused = "; ".join(dict.fromkeys(filter(None, reasons)))
        if row.partition is None:
            lacking = "it has no node of its own in the lowered graph"
            return refused or (lacking if self.nodes else "opgap has no plan of this program")
        if refused:
            return f"the backend's partitioner took some of its nodes. Of the others: {refused}"
        if not any(it.is_own for it in nodes):
            return "lowering has merged it into a neighbour, which the backend's partitioner took"
        return "the backend's partitioner took it"

    def tensor_between(self, source: int, reader: int) -> str:
        """Its shape as it is read, by the sizes' own names where a delegate's border has those."""
        given = self.inputs[reader][source]
        # The table has only the shape of its first part.
        if not given.shape or _SPLITS.search(given.op):
            return ""
        sizes = (it if it.isdecimal() else "[^,]+" for it in given.shape[1:-1].split(", "))
        alike = re.compile(rf"(?:in|out) (\w+\[{', '.join(sizes)}\])")
        nodes = (
            it for end in (reader, given.debug_handle, source) for it in self.nodes.get(end, ())
        )
        found = (alike.fullmatch(text) for node in nodes for text in node.symbolic_border)
        return next((it[1] for it in found if it), given.shape)


def _inputs(table: Sequence[HandleRow], drawn: Collection[int]) -> dict[int, dict[int, HandleRow]]:
    by_handle, inputs = {it.debug_handle: it for it in table}, dict[int, dict[int, HandleRow]]()
    for row in table:
        # Through the views between them. To take a tensor's size is not to read it.
        given = [] if "sym_size" in row.op else row.input_handles
        inputs[row.debug_handle] = {
            source: by_handle[it]
            for it in given
            for source in ([it] if it in drawn else inputs.get(it, ()))
        }
    return inputs


def _as_planned(
    rows: Sequence[GapRow], plan: Sequence[PlanRow], table: Sequence[HandleRow]
) -> list[GapRow]:
    places = place_operators(plan, table)
    placed = ((row, places.get(row.debug_handle, Placement())) for row in rows)
    reason = "the cell did not get as far as comparing"
    return [
        replace(row, partition=it.partition, delegated=it.is_delegated, reason=reason)
        for row, it in placed
    ]


def operator_data(
    graph: CellGraph, sketches: Collection[Sketch], ms: dict[int, float], strings: Strings
) -> list[list[Any]]:
    drawn = {(it.debug_handle, it.output_index): it for it in sketches}

    def data(row: GapRow) -> list[Any]:
        handle, members = row.debug_handle, graph.groups.members(row)
        sketch = drawn.get((handle, row.output_index))
        texts = (
            wording.operator_name(row),
            row.module,
            row.method,
            wording.short_source(row.source),
            row.reason or "",
            wording.operator_place(row),
            graph.why_there(row),
            graph.groups.name(row),
            graph.groups.module(row),
        )
        return [
            row.debug_handle,
            row.output_index,
            [strings[text] for text in texts],
            row.partition,
            row.group_handle,
            [[it, strings[graph.tensor_between(it, handle)]] for it in graph.inputs[handle]],
            [gap_figure(row, it) for it in ("local", "quantization", "accumulated", "effect")],
            _short(ms.get(row.debug_handle)),
            sketch and _sketch_data(sketch),
            [it.debug_handle for it in members],
            int(handle in graph.drawn),
        ]

    return [*map(data, graph.rows)]


def earlier_data(graph: CellGraph, every: Sequence[GapRow], baseline: Side) -> dict[str, Any]:
    """For each operator, its counterpart's own and accumulated gap in the baseline."""
    before = baseline.run.operator_rows(baseline.cell.name)
    pairs = match_operators(before, every)
    outputs: dict[int, deque[GapRow]] = defaultdict(deque)
    for row in before:
        outputs[row.debug_handle].append(row)
    # An operator's outputs pair in their order.
    each = (outputs[pairs.get(row.debug_handle, 0)] for row in graph.rows)
    rows = (own.popleft() if own else None for own in each)
    return {
        "run": baseline.run.report.run,
        "figures": [it and [_own(it), gap_figure(it, "accumulated")] for it in rows],
    }


def gap_figure(row: GapRow, gap: str) -> float | str | None:
    value = getattr(row, f"{gap}_sqnr_db")
    is_due = row.status == "measured" and gap == "local"
    is_broken = is_due or getattr(row, f"{gap}_nonfinite_mismatches", None)
    return BROKEN if value is None and is_broken else rounded(value)


def rounded(value: float | None) -> float | None:
    return round(value, 1) if value is not None and math.isfinite(value) else None


def _own(row: GapRow) -> float | str | None:
    return BROKEN if row.own_sqnr_db == -math.inf else rounded(row.own_sqnr_db)


def _sketch_data(sketch: Sketch) -> list[Any]:
    most = math.log1p(max(*sketch.reference, *sketch.device))
    histograms = (_levels([*map(math.log1p, it)], most) for it in (sketch.reference, sketch.device))
    worst = max(sketch.by_channel, default=0.0)
    return [
        sketch.sample,
        sketch.call,
        sketch.shape,
        [*map(_short, sketch.value_range)],
        *histograms,
        _levels(sketch.by_channel, worst),
        _short(worst),
        sketch.nonfinite,
        sketch.bounds and [*map(_short, sketch.bounds)],
        sketch.clipped,
    ]


def _levels(values: Sequence[float], most: float) -> str:
    """A character for each. Rounded up, so that a single outlier stays visible."""
    return "".join(_LEVELS[math.ceil(it / (most or 1) * (len(_LEVELS) - 1))] for it in values)


def _short(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
