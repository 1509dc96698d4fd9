"""What a cell's partitions, its fallbacks to the CPU and its modules cost."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from typing_extensions import Self

from opgap.artifacts.tables.rows import GapRow, PlanRow, TimeRow

NO_DELEGATE = "this target has no delegate"
WITH_ITS_OPERATOR = "it stays with its operator"
_ROOM, _CALLING_MS = 0.25, 0.05
_Node = tuple[str, str]
"""A method, and a node's id in it."""


def total_ms(times: Sequence[TimeRow]) -> float:
    return sum(row.ms for row in times if row.kind in ("partition", "operator"))


def adds_up(parts_ms: float, latency_ms: float) -> bool:
    """A latency also has the time that it takes to call the runtime."""
    return (1 - _ROOM) * latency_ms - _CALLING_MS <= parts_ms <= (1 + _ROOM) * latency_ms


@dataclass(frozen=True)
class Fallback:
    """The operators of one kind that are on the CPU for one reason."""

    op: str
    """Of the model."""
    node_op: str
    """What is on the CPU, which may be a part of it, or a conversion that was added for it."""
    is_added: bool
    reason: str
    rule: str | None
    handles: tuple[int, ...]
    modules: tuple[str, ...]
    nodes: int
    ms: float | None
    border_ms: float | None
    """What the delegates beside it spend on converting its inputs and outputs."""
    border_bytes: int

    @property
    def total_ms(self) -> float:
        return (self.ms or 0) + (self.border_ms or 0)


@dataclass(frozen=True)
class Costs:
    total_ms: float | None
    """Of all partitions and CPU operators, as they were profiled."""
    partition_ms: dict[int, float]
    operator_ms: dict[int, float]
    """By debug handle, as far as it is known."""
    fallbacks: list[Fallback]
    """The most expensive first."""
    module_bytes: dict[str, int]
    """The largest first."""

    @classmethod
    def of(
        cls,
        plan: Sequence[PlanRow],
        operators: Sequence[GapRow],
        times: Sequence[TimeRow],
        program_bytes: int | None,
        latency_ms: float | None,
    ) -> Self:
        # A device's dump, or a run of an earlier release, may have times that do not.
        times = times if latency_ms is None or adds_up(total_ms(times), latency_ms) else ()
        by_handle = {row.debug_handle: row for row in operators}
        partitions, own = defaultdict[int, float](float), defaultdict[int, float](float)
        for row in times:
            if row.kind == "partition" and row.partition is not None:
                partitions[row.partition] += row.ms
            elif row.debug_handle is not None:
                own[row.debug_handle] += row.ms
        fallbacks = _fallbacks(plan, by_handle, times) if _is_split(plan) else []
        return cls(
            total_ms=total_ms(times) or None,
            partition_ms=dict(partitions),
            operator_ms=dict(own),
            fallbacks=sorted(fallbacks, key=lambda it: (-it.total_ms, -it.border_bytes)),
            module_bytes=_module_bytes(plan, by_handle, program_bytes),
        )


def _is_split(plan: Sequence[PlanRow]) -> bool:
    """A target without a delegate has no fallbacks."""
    return any(row.reason != NO_DELEGATE for row in plan)


def _fallbacks(
    plan: Sequence[PlanRow], operators: Mapping[int, GapRow], times: Sequence[TimeRow]
) -> Iterator[Fallback]:
    units: dict[object, list[PlanRow]] = defaultdict(list)
    for row in plan:
        if row.partition is None:
            units[row.debug_handle or _node(row)].append(row)
    kinds: dict[tuple[str, str, bool, str, str | None], list[PlanRow]] = defaultdict(list)
    for rows in units.values():
        lead = max(rows, key=_weight)
        operator = operators.get(lead.debug_handle or 0)
        op = operator.op if operator else lead.op
        kinds[op, lead.op, lead.inserted, lead.reason or "", lead.rule] += rows
    node_ms = {(it.method, it.node_id): it.ms for it in times if it.kind == "operator"}
    border_bytes, border_ms = _borders(plan, times)
    for kind, rows in kinds.items():
        handles = tuple(dict.fromkeys(it.debug_handle for it in rows if it.debug_handle))
        yield Fallback(
            *kind,
            handles=handles,
            modules=tuple(dict.fromkeys(operators[it].module for it in handles if it in operators)),
            nodes=sum(row.op == kind[1] for row in rows),
            ms=sum(node_ms.get(_node(row), 0) for row in rows) if times else None,
            border_ms=sum(border_ms[_node(row)] for row in rows) if times else None,
            border_bytes=sum(border_bytes[_node(row)] for row in rows),
        )


def _weight(row: PlanRow) -> tuple[bool, bool, bool]:
    """Of an operator's nodes on the CPU, the greatest is why the others are there."""
    return row.reason != WITH_ITS_OPERATOR, row.is_own and row.is_compute, row.op != "getitem"


def _borders(
    plan: Sequence[PlanRow], times: Sequence[TimeRow]
) -> tuple[Counter[_Node], dict[_Node, float]]:
    """For each CPU node. A partition's conversions are shared out by the bytes that cross."""
    rows = {_node(row): row for row in plan}
    crossing: dict[int, Counter[_Node]] = defaultdict(Counter)
    edges = {
        (source, reader.partition): reader
        for reader in plan
        for name in reader.inputs
        if (source := rows.get((reader.method, name))) and source.partition != reader.partition
    }
    for (source, _), reader in edges.items():
        for inside, outside in ((source, reader), (reader, source)):
            if inside.partition is not None and outside.partition is None:
                crossing[inside.partition][_node(outside)] += source.output_bytes
    whole, converting = Counter[int | None](), defaultdict[int | None, float](float)
    for row in plan:
        whole[row.partition] += row.border_bytes
    for time in times:
        converting[time.partition] += time.ms * (time.kind == "border")
    sizes, ms = Counter[_Node](), defaultdict[_Node, float](float)
    for partition, nodes in crossing.items():
        for node, size in nodes.items():
            sizes[node] += size
            ms[node] += converting[partition] * size / max(whole[partition], nodes.total(), 1)
    return sizes, ms


def _module_bytes(
    plan: Sequence[PlanRow], operators: Mapping[int, GapRow], program_bytes: int | None
) -> dict[str, int]:
    sizes = Counter[str]()
    for row in plan:
        operator = operators.get(row.debug_handle or 0)
        sizes[operator.module if operator else ""] += row.weight_bytes
    # A backend may store the weights in fewer bits than it was given.
    share = min((program_bytes or sizes.total()) / max(sizes.total(), 1), 1)
    return {module: round(size * share) for module, size in sizes.most_common() if size}


def _node(row: PlanRow) -> _Node:
    return row.method, row.node_id
