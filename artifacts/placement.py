"""Where the plan puts each operator, which may be several edge nodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from opgap.artifacts.tables import PlanRow


@dataclass(frozen=True)
class Placement:
    partition: int | None = None
    """The partition of its last delegated node."""
    is_delegated: bool = False
    """All of its arithmetic is in a delegate."""
    et_debug_handles: tuple[int, ...] = ()


def place_operators(plan: Sequence[PlanRow]) -> dict[int, Placement]:
    nodes: dict[int, list[PlanRow]] = defaultdict(list)
    for row in plan:
        if row.debug_handle is not None and not row.inserted:
            nodes[row.debug_handle].append(row)
    return {handle: _place(rows) for handle, rows in nodes.items()}


def _place(rows: list[PlanRow]) -> Placement:
    partitions = [row.partition for row in rows if row.partition is not None]
    deciding = [row for row in rows if row.is_compute] or rows
    return Placement(
        partition=partitions[-1] if partitions else None,
        is_delegated=all(row.partition is not None for row in deciding),
        et_debug_handles=tuple(
            sorted({row.et_debug_handle for row in rows if row.et_debug_handle})
        ),
    )
