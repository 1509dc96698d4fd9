"""Where the plan puts each operator, which may be several edge nodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opgap.artifacts.tables.rows import HandleRow, PlanRow


@dataclass(frozen=True)
class Placement:
    partition: int | None = None
    """The partition of its last delegated node."""
    is_delegated: bool = False
    """All of its arithmetic is in a delegate."""
    et_debug_handles: tuple[int, ...] = ()
    cpu_ops: tuple[str, ...] = ()
    """The edge operators that do its work outside a delegate."""


def place_operators(
    plan: Sequence[PlanRow], operators: Sequence[HandleRow]
) -> dict[int, Placement]:
    nodes: dict[int, list[PlanRow]] = defaultdict(list)
    for row in plan:
        if row.debug_handle is not None and not row.inserted:
            nodes[row.debug_handle].append(row)
    placed = {handle: _place(rows) for handle, rows in nodes.items()}
    # What has no node was merged: a batch norm into its input, and all else into its reader.
    for operator in operators:
        if "batch_norm" in operator.op and operator.input_handles:
            _merge(placed, operator.debug_handle, into=operator.input_handles[0])
    for operator in reversed(operators):
        for source in operator.input_handles:
            _merge(placed, source, into=operator.debug_handle)
    return placed


def decomposed_nodes(plan: Sequence[PlanRow]) -> list[PlanRow]:
    """The nodes of the delegated operators whose arithmetic is spread over several."""
    own = [row for row in plan if row.is_own]
    counts = Counter(row.debug_handle for row in own if row.is_compute and "pad" not in row.op)
    delegated = {row.debug_handle for row in own if row.partition is not None}
    return [row for row in own if counts[row.debug_handle] > 1 and row.debug_handle in delegated]


def _merge(placed: dict[int, Placement], handle: int, into: int) -> None:
    if handle not in placed and into in placed:
        placed[handle] = replace(placed[into], et_debug_handles=(), cpu_ops=())


def _place(rows: list[PlanRow]) -> Placement:
    partitions = [row.partition for row in rows if row.partition is not None]
    deciding = [row for row in rows if row.is_compute] or rows
    return Placement(
        partition=partitions[-1] if partitions else None,
        is_delegated=all(row.partition is not None for row in deciding),
        et_debug_handles=tuple(
            sorted({row.et_debug_handle for row in rows if row.et_debug_handle})
        ),
        cpu_ops=tuple(row.op for row in deciding if row.partition is None and row.is_own),
    )
