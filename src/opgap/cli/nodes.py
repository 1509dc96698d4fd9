"""One operator, opened: the edge nodes that it became, and their gaps."""

from collections.abc import Iterator

from opgap.artifacts.report import wording
from opgap.artifacts.report.blocks import Block, Listing, Text
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.tables.rows import PlanRow
from opgap.cli.view import View
from opgap.configs.errors import NotFoundError

_LEGEND = (
    "SQNR in dB. local: against PyTorch on the device's inputs. accum.: against the same edge"
    " program in PyTorch."
)
_NO_GAPS = "Only a delegate that dumps its own tensors gives gaps for the nodes of an operator."


def nodes_view(run: StoredRun, name: str, handle: int) -> View:
    operators = {row.debug_handle: row for row in run.operator_rows(name)}
    if handle not in operators:
        raise NotFoundError(f"{run.cell(name).name} has handles 1 to {max(operators, default=0)}.")
    nodes = [row for row in run.plan_rows(name) if row.debug_handle == handle]
    measured = [row for row in run.node_rows(name) if row.debug_handle == handle]

    def columns(node: PlanRow) -> Iterator[str]:
        yield from (node.node_id, "inserted" if node.inserted else "part", wording.place_text(node))
        for figure in ("local_sqnr_db", "accumulated_sqnr_db") if measured else ():
            values = (getattr(it, figure) for it in measured if it.node_id == node.node_id)
            yield ", ".join("NaN/Inf" if it is None else wording.decibels(it) for it in values)

    headings = "node_id", "role", "runs in", *[">local", ">accum."] * bool(measured)
    blocks: list[Block] = [Text(wording.operator_heading(operators[handle]), "strong")]
    if nodes:
        blocks.append(Listing("", headings, [[*columns(node)] for node in nodes]))
        blocks.append(Text(_LEGEND if measured else _NO_GAPS, "quiet"))
    else:
        blocks.append(Text("It has no node of its own: a pass merged it into a neighbour."))
    return View({"operator": operators[handle], "nodes": nodes, "gaps": measured}, blocks)
