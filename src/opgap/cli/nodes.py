"""One operator, opened: the edge nodes that it became, and their gaps."""

from collections import defaultdict

from rich.console import Console

from opgap.artifacts.report import wording
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import NodeRow
from opgap.cli.terminal import listing, plain, print_json
from opgap.configs.errors import NotFoundError

_LEGEND = (
    "SQNR in dB. local: against PyTorch on the device's inputs. accum.: against the same edge"
    " program in PyTorch."
)
_NO_GAPS = "Only a delegate that dumps its own tensors gives gaps for the nodes of an operator."


def print_nodes(console: Console, run: StoredRun, name: str, handle: int, as_json: bool) -> None:
    operators = {row.debug_handle: row for row in run.operator_rows(name)}
    if handle not in operators:
        raise NotFoundError(f"{run.cell(name).name} has handles 1 to {max(operators, default=0)}.")
    nodes = [row for row in run.plan_rows(name) if row.debug_handle == handle]
    measured = [row for row in run.node_rows(name) if row.debug_handle == handle]
    if as_json:
        print_json({"operator": operators[handle], "nodes": nodes, "gaps": measured})
        return
    operator = operators[handle]
    console.print(plain(f"Handle {handle}: {operator.op} in {operator.module or '(root)'}", "bold"))
    if not nodes:
        console.print(plain("It has no node of its own: a pass merged it into a neighbour."))
        return
    gaps: dict[str, list[NodeRow]] = defaultdict(list)
    for row in measured:
        gaps[row.node_id].append(row)
    rows = listing("node_id", "role", "runs in", *([">local", ">accum."] if measured else []))
    for node in nodes:
        columns = [node.node_id, "inserted" if node.inserted else "part", wording.place_text(node)]
        for figure in ("local_sqnr_db", "accumulated_sqnr_db") if measured else ():
            values = (getattr(gap, figure) for gap in gaps[node.node_id])
            columns.append(
                ", ".join("NaN/Inf" if v is None else wording.decibels(v) for v in values)
            )
        rows.add_row(*map(plain, columns))
    console.print(rows)
    console.print(plain(_LEGEND if measured else _NO_GAPS, "dim"))
