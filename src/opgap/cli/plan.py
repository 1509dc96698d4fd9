"""A cell's plan: its partitions, and why each other node is on the CPU."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from opgap.artifacts.report import wording
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import GapRow, PlanRow
from opgap.cli.terminal import listing, plain, print_json


def print_plan(console: Console, run: StoredRun, name: str, every_row: bool, as_json: bool) -> None:
    cell, plan = run.cell(name), run.plan_rows(name)
    if as_json:
        print_json({"cell": cell, "plan": plan})
        return
    operators = {row.debug_handle: row for row in run.operator_rows(name)}
    own = [row for row in plan if row.is_own]
    console.print(_node_table(plan if every_row else own, operators))
    if cell.border_bytes:
        console.print()
        console.print(_partition_table(plan))
    compute = [row for row in own if row.is_compute]
    delegated = sum(row.partition is not None for row in compute)
    border = "" if cell.border_bytes is None else f", {cell.border_bytes:,} border bytes"
    share = f" ({delegated / len(compute):.0%})" if compute else ""
    console.print()
    console.print(
        plain(f"{cell.name}: ", "bold")
        + plain(
            f"{cell.partitions} partition(s), {delegated} of {len(compute)} compute nodes"
            f" delegated{share}{border}."
        )
    )
    if cell.departure:
        console.print(plain(f"{cell.departure.summary} To get it in your own script:", "yellow"))
        for line in cell.departure.recipe.splitlines():
            console.print(plain(f"  {line}", "cyan"), soft_wrap=True)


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


def _partition_table(plan: Sequence[PlanRow]) -> Table:
    partitions: dict[int, list[PlanRow]] = defaultdict(list)
    for row in plan:
        if row.partition is not None:
            partitions[row.partition].append(row)
    is_symbolic = any(row.symbolic_border for row in plan)
    headings = ">delegate", ">nodes", ">operations", ">border bytes"
    table = listing(*headings, *["symbolic sizes at its border"] * is_symbolic)
    for number, rows in partitions.items():
        figures = (
            number,
            len(rows),
            sum(row.operations for row in rows),
            sum(row.border_bytes for row in rows),
        )
        crossing = sorted({it for row in rows for it in row.symbolic_border})
        texts = *(f"{figure:,}" for figure in figures), *["\n".join(crossing)] * is_symbolic
        table.add_row(*map(plain, texts))
    return table
