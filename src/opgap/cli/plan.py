"""A cell's plan: its partitions, why each other node is on the CPU, and what they cost."""

from collections import defaultdict
from collections.abc import Sequence

from opgap.artifacts.report import cost_wording, wording
from opgap.artifacts.report.blocks import Block, Listing, Section, Text, toned
from opgap.artifacts.report.costs import NO_DELEGATE, WITH_ITS_OPERATOR, Costs
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import GapRow, PlanRow
from opgap.cli.view import View

_MOST_LISTED = 10


def plan_view(run: StoredRun, name: str, every_row: bool) -> View:
    cell, costs = run.cell(name), run.costs(name)
    # A finished program has no plan, and yet its partitions have their times.
    plan = run.plan_rows(name) if cell.files.plan or not costs.total_ms else []
    operators, shown = (
        run.operator_rows(name),
        [it for it in plan if every_row or it.is_own or _splits(it)],
    )
    blocks: list[Block] = [_node_table(shown, operators)] * bool(plan)
    blocks += [_partition_table(plan, costs)] * bool(cell.border_bytes or costs.partition_ms)
    blocks += cost_wording.sections(cell, costs, operators, None if every_row else _MOST_LISTED)
    data = {"cell": cell, "plan": plan, "times": run.time_rows(name), "costs": costs}
    return View(data, [*blocks, _totals(cell, plan)])


def _totals(cell: CellReport, plan: Sequence[PlanRow]) -> Section:
    splitting = [row for row in plan if _splits(row)]
    compute = [row for row in plan if row.is_own and row.is_compute]
    delegated = sum(row.partition is not None for row in compute)
    counts = [f"{cell.partitions} partition(s)"]
    if compute:
        share = delegated / len(compute)
        counts.append(f"{delegated} of {len(compute)} compute nodes delegated ({share:.0%})")
    counts += [f"{len(splitting)} other node(s) on the CPU"] * bool(splitting)
    counts += [] if cell.border_bytes is None else [f"{cell.border_bytes:,} border bytes"]
    parts: list[Block] = [Text(it) for it in [wording.program_text(cell)] if it]
    if cell.departure:
        title = f"{cell.departure.summary} To get it in your own script"
        parts.append(Section(title, [Text(cell.departure.recipe, "code")]))
    return Section(cell.name, parts, Text(f"{', '.join(counts)}."))


def _splits(row: PlanRow) -> bool:
    """It computes nothing, as with a cast, and the delegate has refused it."""
    is_refused = row.partition is None and row.reason not in (NO_DELEGATE, WITH_ITS_OPERATOR)
    return is_refused and not (row.rule or (row.is_own and row.is_compute))


def _node_table(rows: Sequence[PlanRow], operators: Sequence[GapRow]) -> Listing:
    has_methods = len({row.method for row in rows}) > 1
    modules = {it.debug_handle: wording.module_name(it, has_methods) for it in operators}

    def columns(row: PlanRow) -> list[Text]:
        handle, why = row.debug_handle or 0, wording.reason_text(row)
        names = str(handle or ""), wording.short_op(row.op), modules.get(handle, "")
        why = f"free here: {row.no_op}" if row.no_op else why
        return toned([*names, wording.place_text(row), why], "warning" if row.rule else "")

    return Listing("", (">handle", "node", "module", "runs in", "why"), [*map(columns, rows)])


def _partition_table(plan: Sequence[PlanRow], costs: Costs) -> Listing:
    partitions: dict[int, list[PlanRow]] = defaultdict(list, {it: [] for it in costs.partition_ms})
    for row in plan:
        if row.partition is not None:
            partitions[row.partition].append(row)
    is_symbolic = any(row.symbolic_border for row in plan)
    headings = ">delegate", ">nodes", ">operations", ">border bytes"
    timed = [">ms"] * bool(costs.total_ms)
    table = []
    for number, rows in sorted(partitions.items()):
        figures = (
            number,
            len(rows),
            sum(row.operations for row in rows),
            sum(row.border_bytes for row in rows),
        )
        crossing = sorted({it for row in rows for it in row.symbolic_border})
        texts = [f"{figure:,}" if rows or not at else "-" for at, figure in enumerate(figures)]
        texts += [cost_wording.timed_text(costs.partition_ms.get(number), costs)] * len(timed)
        texts += ["\n".join(crossing)] * is_symbolic
        table.append(texts)
    return Listing("", [*headings, *timed, *["symbolic sizes at its border"] * is_symbolic], table)
