"""Lowers a program along its plan, as it ships or with taps."""

from collections.abc import Sequence
from pathlib import Path

from torch.fx import Node

from opgap.artifacts.records import Binary, Tap
from opgap.artifacts.tables.placement import Placement
from opgap.configs.errors import OpgapError
from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.lowering.instrument import add_outputs, as_int32, output_positions
from opgap.tasks.engine.lowering.tap_budget import divide, planned_bytes
from opgap.tasks.engine.lowering.taps import choose_taps
from opgap.tasks.engine.partitioning.plan import Plan, Planners, follow
from opgap.tasks.graphs.fusions import Fusions
from opgap.tasks.graphs.operators import has_delegates
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.scalars import as_scalar_tensor


class PlanMismatch(OpgapError):
    """The lowering did not follow the plan."""


def build_shipped(backend: Backend, program: Program, plan: Plan, folder: Path) -> Binary:
    def check(followed: Plan) -> None:
        places = ({(row.node_id, row.partition) for row in it.rows} for it in (plan, followed))
        if moved := sorted({node for node, _ in set.symmetric_difference(*places)}):
            raise PlanMismatch(
                f"{backend.target.title}'s partitioner did not repeat its plan:"
                f" {', '.join(moved[:5])} moved. Run 'opgap rerun --from partition'."
            )

    return build(backend, program, follow(backend, program.exported, plan, check), folder)


def build_tapped(
    backend: Backend,
    program: Program,
    plan: Plan,
    taps: dict[Node, Tap],
    folder: Path,
    budget: int,
    number: int = 0,
) -> Binary:
    """One pass's program, whose share of the taps takes at most `budget` bytes."""
    passes = divide({node: planned_bytes(program, node) for node in taps}, budget)
    own = [(node, taps[node]) for node in passes[number]]
    binary = build(backend, program, follow(backend, program.exported, plan), folder, own)
    return binary.model_copy(update={"passes": len(passes)})


def all_taps(
    backend: Backend, program: Program, placements: dict[int, Placement]
) -> dict[Node, Tap]:
    taps = choose_taps(program, placements, backend.fusions() or Fusions())
    for node, tap in taps.items():
        is_inside = (
            placements.get(tap.debug_handle, Placement()).is_delegated and not tap.is_model_output
        )
        if is_inside and not backend.has_int64 and tap.dtype == "int64" and not tap.is_symbolic:
            taps[node] = tap.model_copy(update={"is_narrowed": True})
    return taps


def build(
    backend: Backend,
    program: Program,
    partitioner: Planners | None,
    folder: Path,
    taps: Sequence[tuple[Node, Tap]] = (),
) -> Binary:
    computed, own = output_positions(program), len(program.returned())
    tap_bytes = sum(planned_bytes(program, node) for node, _ in taps)
    tap_positions = add_outputs(program, [_as_output(program, *pair) for pair in taps])
    count = len(program.returned())
    edge = backend.to_edge(program.exported, partitioner)
    is_delegated = has_delegates(edge.exported_program().graph_module)
    written = backend.write(edge, folder)
    return Binary(
        runnable=written.runnable,
        size_bytes=(folder / written.deployable).stat().st_size if written.deployable else None,
        is_delegated=is_delegated,
        is_stateful=bool(program.state),
        output_positions=tuple(position + own - count for position in computed),
        taps=tuple(tap for _, tap in taps),
        tap_positions=tuple(position - count for position in tap_positions),
        tap_bytes=tap_bytes,
        has_data=written.has_data,
    )


def _as_output(program: Program, node: Node, tap: Tap) -> Node:
    if tap.is_symbolic and node not in program.returned():
        return as_scalar_tensor(node)
    return as_int32(node) if tap.is_narrowed else node
