"""A cell's plan: its partitions, why each other node is on the CPU, and what they cost."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from opgap.artifacts.report import cost_wording, wording
from opgap.artifacts.report.costs import NO_DELEGATE, WITH_ITS_OPERATOR, Costs
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import GapRow, PlanRow
from opgap.cli.terminal import listing, plain, print_indented, print_json, print_listing

_MOST_LISTED = 10


def print_plan(console: Console, run: StoredRun, name: str, every_row: bool, as_json: bool) -> None:
    cell, costs = run.cell(name), run.costs(name)
    # A finished program has no plan, and yet its partitions have their times.
    plan = run.plan_rows(name) if cell.files.plan or not costs.total_ms else []
    if as_json:
        print_json({"cell": cell, "plan": plan, "times": run.time_rows(name), "costs": costs})
        return
    operators = {row.debug_handle: row for row in run.operator_rows(name)}
    splitting = [row for row in plan if _splits(row)]
    if plan:
        shown = [row for row in plan if every_row or row.is_own or _splits(row)]
        console.print(_node_table(shown, operators))
    if cell.border_bytes or costs.partition_ms:
        console.print()
        console.print(_partition_table(plan, costs))
    most = None if every_row else _MOST_LISTED
    for title, headings, rows in cost_wording.listings(costs, [*operators.values()], most):
        console.print()
        console.print(plain(title, "bold"), end="")
        print_listing(console, headings, rows)
    _print_fallbacks(console, costs, most)
    compute = [row for row in plan if row.is_own and row.is_compute]
    delegated = sum(row.partition is not None for row in compute)
    counts = [f"{cell.partitions} partition(s)"]
    if compute:
        share = delegated / len(compute)
        counts.append(f"{delegated} of {len(compute)} compute nodes delegated ({share:.0%})")
    counts += [f"{len(splitting)} other node(s) on the CPU"] * bool(splitting)
    counts += [] if cell.border_bytes is None else [f"{cell.border_bytes:,} border bytes"]
    console.print()
    console.print(plain(f"{cell.name}: ", "bold") + plain(f"{', '.join(counts)}."))
    if said := wording.program_text(cell):
        console.print(plain(said))
    if cell.departure:
        console.print(plain(f"{cell.departure.summary} To get it in your own script:", "yellow"))
        for line in cell.departure.recipe.splitlines():
            console.print(plain(f"  {line}", "cyan"), soft_wrap=True)


def _splits(row: PlanRow) -> bool:
    """It computes nothing, as with a cast, and the delegate has refused it."""
    is_refused = row.partition is None and row.reason not in (NO_DELEGATE, WITH_ITS_OPERATOR)
    return is_refused and not (row.rule or (row.is_own and row.is_compute))


def _print_fallbacks(console: Console, costs: Costs, most: int | None) -> None:
    if costs.fallbacks:
        console.print()
        console.print(plain("Left on the CPU, the dearest first", "bold"))
    for rank, fallback in enumerate(costs.fallbacks[:most], 1):
        what, *rest = cost_wording.fallback_lines(fallback, costs)
        print_indented(console, plain(f"{rank}. ") + plain(what, "bold"), 2)
        for line in rest:
            print_indented(console, plain(line), 5)
    if more := len(costs.fallbacks[most:]) if most else 0:
        print_indented(console, plain(f"and {more} more, which --all lists", "dim"), 2)


def _node_table(rows: Sequence[PlanRow], operators: dict[int, GapRow]) -> Table:
    table = listing(">handle", "node", "module", "runs in", "why")
    has_methods = len({row.method for row in rows}) > 1
    for row in rows:
        operator = operators.get(row.debug_handle or 0)
        place = wording.place_text(row)
        why = f"free here: {row.no_op}" if row.no_op else wording.reason_text(row)
        columns = (
            row.debug_handle or "",
            wording.short_op(row.op),
            wording.module_name(operator, has_methods) if operator else "",
            place,
            why,
        )
        table.add_row(
            *(plain(str(column)) for column in columns), style="yellow" if row.rule else None
        )
    return table


def _partition_table(plan: Sequence[PlanRow], costs: Costs) -> Table:
    partitions: dict[int, list[PlanRow]] = defaultdict(list, {it: [] for it in costs.partition_ms})
    for row in plan:
        if row.partition is not None:
            partitions[row.partition].append(row)
    is_symbolic = any(row.symbolic_border for row in plan)
    headings = ">delegate", ">nodes", ">operations", ">border bytes"
    timed = [">ms"] * bool(costs.total_ms)
    table = listing(*headings, *timed, *["symbolic sizes at its border"] * is_symbolic)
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
        table.add_row(*map(plain, texts))
    return table
