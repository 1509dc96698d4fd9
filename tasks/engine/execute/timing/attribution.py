"""Finds the partition and the operator behind each of a profile's events."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from opgap.artifacts.report.wording import short_op
from opgap.artifacts.tables.rows import PlanRow, TimeRow
from opgap.configs.backends import installed_backends
from opgap.tasks.engine.execute.timing.events import Event


@dataclass(frozen=True)
class MethodMap:
    """What is known of one method's instructions."""

    method: str
    plan: Sequence[PlanRow]
    et_debug_handles: Mapping[int, Sequence[int]]
    """By instruction. A delegate's are in the order of its graph."""
    delegates: Sequence[str]
    named: Mapping[str, int | None] = field(default_factory=dict)
    """ExecuTorch's handle for each name that a delegate has mapped."""


def attribute(
    known: MethodMap, executions: Sequence[Mapping[Event, float]], first_partition: int = 0
) -> Iterator[TimeRow]:
    """Each event's median. Without a plan, the partitions are numbered in their order."""
    events = dict.fromkeys(event for execution in executions for event in execution)
    rows: dict[int, list[TimeRow]] = defaultdict(list)
    for event in events:
        ms = round(median(it.get(event, 0.0) for it in executions), 6)
        kind = "operator" if not event.is_delegated else "inside" if event.name else "partition"
        row = TimeRow(known.method, event.instruction, kind, event.name or "", ms)  # type: ignore[arg-type]
        rows[event.instruction].append(row)
    on_cpu = [row for row in known.plan if row.partition is None and row.op != "getitem"]
    partitions: dict[int, list[PlanRow]] = defaultdict(list)
    for node in known.plan:
        if node.partition is not None:
            partitions[node.partition].append(node)
    for instruction, (call, *inside) in rows.items():
        handles = known.et_debug_handles.get(instruction, ())
        if call.kind == "operator":
            yield _attributed_to(call, _take_node(on_cpu, handles, call.name))
            continue
        number = _partition_with(partitions, {*handles}) if known.plan else first_partition
        first_partition += 1
        nodes = _in_order(partitions.pop(number, []), handles) if number is not None else []
        kernels = _attribute_kernels(inside, nodes, known)
        yield from (replace(it, partition=number) for it in (call, *kernels))


def _take_node(nodes: list[PlanRow], handles: Sequence[int], kernel: str) -> PlanRow | None:
    """The parts of an operator share their handle, and a late pass may have given a node none."""
    name = kernel.partition(".")[0]
    own = [node for node in nodes if node.et_debug_handle in handles]
    alike = [node for node in own or nodes if node.op.split(".")[-2:][0] == name]
    if alike and (own or len({it.debug_handle for it in alike}) == 1):
        nodes.remove(alike[0])
        return alike[0]
    return own[0] if own else None


def _partition_with(partitions: Mapping[int, Sequence[PlanRow]], handles: set[int]) -> int | None:
    def likeness(number: int) -> float:
        own = {node.et_debug_handle for node in partitions[number]}
        return len(own & handles) / len(own | handles)

    return max(partitions, key=likeness, default=None)


def _in_order(nodes: Sequence[PlanRow], handles: Sequence[int]) -> list[PlanRow]:
    places = {handle: place for place, handle in reversed([*enumerate(handles)])}
    own = (node for node in nodes if node.is_own)
    return sorted(own, key=lambda node: places.get(node.et_debug_handle or 0, len(handles)))


def _attribute_kernels(
    kernels: Sequence[TimeRow], nodes: Sequence[PlanRow], known: MethodMap
) -> list[TimeRow]:
    """Where a name gives only a kind, the n-th kernel is the n-th operator, if the counts agree."""
    by_handle = {node.et_debug_handle: node for node in nodes}
    found = {it: by_handle.get(known.named[it.name]) for it in kernels if it.name in known.named}
    backends = [it for it in installed_backends().values() if it.delegate_id in known.delegates]
    for pattern, ops in (it for backend in backends for it in backend.profiled_kernels.items()):
        named = [it for it in kernels if re.match(pattern, it.name) and it not in found]
        alike = [node for node in nodes if short_op(node.op) in ops]
        if len(named) == len(alike):
            found |= zip(named, alike, strict=True)
    borders = [it.converting_kernels for it in backends if it.converting_kernels]
    return [
        replace(it, kind="border")
        if it not in found and any(re.match(pattern, it.name) for pattern in borders)
        else _attributed_to(it, found.get(it))
        for it in kernels
    ]


def _attributed_to(row: TimeRow, node: PlanRow | None) -> TimeRow:
    return replace(row, debug_handle=node.debug_handle, node_id=node.node_id) if node else row
