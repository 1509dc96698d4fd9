"""The plan: each edge node's partition, or why it stays on the CPU."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.artifacts.report.costs import NO_DELEGATE, WITH_ITS_OPERATOR
from opgap.artifacts.report.wording import short_op
from opgap.artifacts.tables.rows import HandleRow, PlanRow
from opgap.configs.rules import Rules
from opgap.tasks.backends.base import Backend, Refusals
from opgap.tasks.engine.handles.resolution import adopt_orphans
from opgap.tasks.engine.partition.borders import find_borders
from opgap.tasks.engine.partition.configured import unmatched_selectors
from opgap.tasks.engine.partition.partitioner import ContextPartitioner, Stopped
from opgap.tasks.engine.partition.rounds import Withdrawal
from opgap.tasks.graphs.delegation.costs import bytes_of, operations_of, weight_bytes
from opgap.tasks.graphs.delegation.partition import Rule
from opgap.tasks.graphs.following import note_shapes, return_borrowed_views
from opgap.tasks.graphs.operators import (
    CASTS,
    base_name,
    call_nodes,
    is_compute,
    is_getitem,
    is_helper,
    is_quantization,
    node_ids,
    op_name,
    producer,
)
from opgap.tasks.graphs.scalars import is_symbolic
from opgap.tasks.graphs.tags import HANDLE, INSERTED, MODULE, OP, ROLE, get_tag, set_tag

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Plan:
    rows: Sequence[PlanRow] = ()
    decomposed: Sequence[int] = ()
    """The handles of withdrawn operators that the backend would have kept whole."""
    unmatched: Sequence[str] = ()

    @classmethod
    def of_methods(cls, plans: Mapping[str, "Plan"]) -> "Plan":
        """With the partitions numbered on from one method to the next."""
        rows: list[PlanRow] = []
        for method, plan in plans.items():
            taken = len({row.partition for row in rows} - {None})
            rows += _renumbered(plan.rows, taken, method)
        first = next(iter(plans.values())).unmatched
        unmatched = [it for it in first if all(it in plan.unmatched for plan in plans.values())]
        return cls(rows, [it for plan in plans.values() for it in plan.decomposed], unmatched)

    def of_method(self, method: str) -> "Plan":
        rows = [row for row in self.rows if row.method == method]
        first = min((row.partition for row in rows if row.partition is not None), default=0)
        return replace(self, rows=_renumbered(rows, -first, method))


class Planner(ContextPartitioner):
    """Repeats an earlier plan's withdrawals, asks the rules, and shows the result to `on_plan`."""

    _operator_tag = HANDLE

    def __init__(
        self,
        backend: Backend,
        inner: Partitioner,
        rules: Iterable[Rule],
        earlier: Plan,
        on_plan: Callable[[Plan], None],
    ) -> None:
        super().__init__(inner, rules)
        if backend.own_lowering and backend.target.rules == Rules():
            # The plan is that of the user's own program, which no rule has corrected.
            self._rules = []
        self._backend, self._earlier, self._on_plan = backend, earlier, on_plan
        self._decomposed = {
            row.debug_handle or 0: _withdrawal(row)
            for row in reversed(earlier.rows)
            if row.rule and row.debug_handle in earlier.decomposed and not row.inserted
        }

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        calls = list(call_nodes(exported_program.graph_module))
        return_borrowed_views(calls)
        adopt_orphans(calls)
        with self._backend.noting_refusals(refusals := Refusals(self._inner, exported_program)):
            result = super().partition(exported_program)
        ids = node_ids(result.tagged_exported_program.graph_module)
        rows = self._rows(ids, refusals.reasons, result.tagged_exported_program)
        unmatched = unmatched_selectors(self._rules, [*ids])
        self._on_plan(Plan(rows, sorted(self._decomposed), unmatched))
        return result

    def _prepare(self, program: ExportedProgram) -> None:
        """The handles are there already, and the plan's own lowering is the dry run."""
        note_shapes(program)

    def _decided(self, program: ExportedProgram) -> Mapping[Node, Withdrawal]:
        """By handle and operator, since taps change the names of nodes."""
        rows, nodes = self._earlier.rows, list(call_nodes(program.graph_module))
        keys = _numbered((row.debug_handle, row.op) for row in rows)
        known = {key: _withdrawal(row) for key, row in zip(keys, rows, strict=True) if row.rule}
        keys = _numbered((get_tag(producer(node)[0], HANDLE), op_name(node)) for node in nodes)
        decided = {
            node: known[key]
            for key, node in zip(keys, nodes, strict=True)
            # Taps add conversions, which follow their operators anyway.
            if key in known and not (self._backend.purpose == "tapped" and is_helper(node))
        }
        return {**super()._decided(program), **decided}

    def _rows(
        self, ids: Mapping[Node, str], refusals: Mapping[Node, str], program: ExportedProgram
    ) -> list[PlanRow]:
        homes = {node: piece for piece in self.partitions for node in piece.nodes}
        in_order = dict.fromkeys(homes[node] for node in ids if node in homes)
        numbers = {piece: number for number, piece in enumerate(in_order)}
        borders, weights = find_borders(in_order, program), weight_bytes(program)
        busy = {node for piece in in_order for node in piece.compute}
        rows = []
        for node, node_id in ids.items():
            operator, home = producer(node)[0], homes.get(node)
            cause = self.withdrawals.get(node) or self._decomposed.get(self._operator_of(node) or 0)
            reason = cause.reason if cause else None if home else self._reason(node, refusals)
            rows.append(
                PlanRow(
                    node_id=node_id,
                    debug_handle=get_tag(operator, HANDLE),
                    op=op_name(node),
                    inserted=_is_inserted(operator),
                    is_compute=is_compute(node),
                    et_debug_handle=node.meta.get("debug_handle"),
                    partition=numbers[home] if home else None,
                    reason=reason,
                    rule=cause.rule if cause else None,
                    round=cause.round if cause else None,
                    no_op=home.no_ops.get(node) if home else None,
                    operations=operations_of(node) if node in busy else 0,
                    border_bytes=borders[node].bytes,
                    output_bytes=bytes_of(node),
                    weight_bytes=weights[node],
                    symbolic_border=tuple(borders[node].symbolic),
                    inputs=tuple(ids[source] for source in node.all_input_nodes if source in ids),
                )
            )
        return rows

    def _reason(self, node: Node, refusals: Mapping[Node, str]) -> str:
        if not self._backend.target.delegates:
            return NO_DELEGATE
        if is_getitem(node) or (is_quantization(node) and node not in refusals):
            return WITH_ITS_OPERATOR
        return refusals.get(node, f"{self._backend.target.title}'s partitioner did not take it")


Planners = Planner | list[Planner]


class _TakesNothing(Partitioner):
    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, {})


def follow(
    backend: Backend,
    program: ExportedProgram,
    plan: Plan,
    on_plan: Callable[[Plan], None] = lambda plan: None,
) -> Planners | None:
    return _planners(backend, program, (), plan, on_plan) if backend.target.delegates else None


def _planners(
    backend: Backend,
    program: ExportedProgram,
    rules: Sequence[Rule],
    earlier: Plan,
    on_plan: Callable[[Plan], None],
) -> Planners:
    """In the form of the backend's own. `on_plan` sees one plan, once the last has settled."""
    own = backend.steps.partitioner(program) if backend.steps.partitioner else _TakesNothing()
    inners, plans = own if isinstance(own, list) else [own], []

    def collect(plan: Plan) -> None:
        plans.append(plan)
        if len(plans) == len(inners):
            on_plan(functools.reduce(_merged, plans))

    # Under the name of the backend's own class, which ExecuTorch's messages quote.
    planners = [
        type(type(inner).__name__, (Planner,), {})(backend, inner, rules, earlier, collect)
        for inner in inners
    ]
    return planners if isinstance(own, list) else planners[0]


def _merged(first: Plan, later: Plan) -> Plan:
    """A later partitioner sees the nodes that the first has left."""
    offset = len({row.partition for row in first.rows} - {None})
    taken = {
        (row.node_id, row.op): replace(row, partition=offset + row.partition)
        for row in later.rows
        if row.partition is not None
    }
    rows = [
        replace(taken[row.node_id, row.op], inputs=row.inputs)
        if row.partition is None and (row.node_id, row.op) in taken
        else row
        for row in first.rows
    ]
    return Plan(rows, sorted({*first.decomposed, *later.decomposed}), first.unmatched)


def plan_while_lowering(
    backend: Backend,
    copies: Iterator[ExportedProgram],
    rules: Sequence[Rule],
    operators: Sequence[HandleRow],
    on_plan: Callable[[Plan], None],
    lower: Callable[[ExportedProgram, Planners], ResultT],
) -> ResultT:
    """Runs the real lowering, and shows `on_plan` the plan as soon as the partitioner has settled.

    It starts again if that withdrew an operator which should then have been decomposed.
    """
    earlier = Plan()

    def review(plan: Plan) -> None:
        if not set(plan.decomposed) <= set(earlier.decomposed):
            raise _StartAgain(plan)
        on_plan(plan)

    while True:
        program = next(copies)
        _name_operators(program, operators)
        try:
            return lower(program, _planners(backend, program, rules, earlier, review))
        except _StartAgain as stopped:
            plan: Plan = stopped.args[0]
        kept = [row for row in plan.rows if row.debug_handle in plan.decomposed]
        earlier = Plan(kept, plan.decomposed)


class _StartAgain(Stopped):
    pass


def _name_operators(program: ExportedProgram, operators: Sequence[HandleRow]) -> None:
    by_handle = {row.debug_handle: row for row in operators}
    for node in call_nodes(program.graph_module):
        if row := by_handle.get(get_tag(node, HANDLE)):
            set_tag(node, OP, row.op)
            set_tag(node, MODULE, row.module)


def _is_inserted(node: Node) -> bool:
    # A pass that adds a conversion may copy its neighbour's tags onto it.
    parent = short_op(get_tag(node, OP) or "")
    is_added_cast = base_name(node) in CASTS and parent.removesuffix("_copy") not in CASTS
    is_added_quantize = is_quantization(node) and "quantize" not in parent
    # Lowering reads sizes afresh, under the tags of whichever operator first needs them.
    is_added_size = is_symbolic(node) and parent != base_name(node) != "_local_scalar_dense"
    return is_added_cast or is_added_quantize or is_added_size or get_tag(node, ROLE) == INSERTED


def _withdrawal(row: PlanRow) -> Withdrawal:
    return Withdrawal(row.rule or "", row.round or 1, row.reason or "")


def _renumbered(rows: Iterable[PlanRow], shift: int, method: str) -> list[PlanRow]:
    return [
        replace(
            row, method=method, partition=None if row.partition is None else row.partition + shift
        )
        for row in rows
    ]


def _numbered(keys: Iterable[object]) -> list[tuple[object, int]]:
    """Each with the number of times that it came before."""
    counters: dict[object, Iterator[int]] = defaultdict(itertools.count)
    return [(key, next(counters[key])) for key in keys]
