"""The lower stage's work."""

from collections.abc import Sequence

from executorch.exir.backend.partitioner import Partitioner
from torch.fx import Node

from opgap.artifacts.parquet import read_rows
from opgap.artifacts.placement import Placement, place_operators
from opgap.artifacts.results import HANDLES, PLAN, Built, Exported, Handled, Partitioned, Tap
from opgap.artifacts.store import Store
from opgap.artifacts.tables import HandleRow, PlanRow
from opgap.configs.errors import OpgapError
from opgap.configs.targets import Target
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import load_program
from opgap.tasks.graphs.scalars import as_scalar_tensor
from opgap.tasks.lower.instrument import add_outputs, as_int32, output_positions
from opgap.tasks.lower.passes import divide, planned_bytes
from opgap.tasks.lower.taps import choose_taps
from opgap.tasks.partition.plan import Plan, follow


class PlanMismatch(OpgapError):
    """The lowering did not follow the plan."""


def build_shipped(
    store: Store, entry: str, target: Target, exported: Exported, partitioned: Partitioned
) -> Built:
    backend = load_backend(target, is_dynamic=exported.is_symbolic)
    plan = _read_plan(store, partitioned)

    def check(followed: Plan) -> None:
        places = ({(row.node_id, row.partition) for row in it.rows} for it in (plan, followed))
        if moved := sorted({node for node, _ in set.symmetric_difference(*places)}):
            raise PlanMismatch(
                f"{backend.title}'s partitioner did not repeat its plan: {', '.join(moved[:5])}"
                f" moved. Remove {store.uri(partitioned.entry)} and run the sweep again."
            )

    program = Program(load_program(store, partitioned.program, exported))
    return build(store, entry, backend, follow(backend, plan, check), program, {})


def build_tapped(
    store: Store,
    entry: str,
    target: Target,
    exported: Exported,
    partitioned: Partitioned,
    handled: Handled,
    only: Sequence[str] | None,
    budget: int,
    number: int,
) -> Built:
    """One pass's program, whose taps take at most `budget` bytes."""
    backend = load_backend(target, "tapped", exported.is_symbolic)
    program = Program(load_program(store, partitioned.program, exported))
    taps = _all_taps(store, backend, program, partitioned, handled)
    if only is not None:
        wanted = set(only)
        taps = {node: tap for node, tap in taps.items() if tap.node_id in wanted}
    passes = divide({node: planned_bytes(program, node) for node in taps}, budget)
    own = {node: taps[node] for node in passes[number]}
    partitioner = follow(backend, _read_plan(store, partitioned))
    return build(store, entry, backend, partitioner, program, own, len(passes))


def list_taps(
    store: Store, target: Target, exported: Exported, partitioned: Partitioned, handled: Handled
) -> list[Tap]:
    program = Program(load_program(store, partitioned.program, exported))
    return list(_all_taps(store, load_backend(target), program, partitioned, handled).values())


def _read_plan(store: Store, partitioned: Partitioned) -> Plan:
    return Plan(read_rows(store.path(partitioned, PLAN), PlanRow), partitioned.decomposed)


def _all_taps(
    store: Store, backend: Backend, program: Program, partitioned: Partitioned, handled: Handled
) -> dict[Node, Tap]:
    operators = read_rows(store.path(handled, HANDLES), HandleRow)
    placements = place_operators(_read_plan(store, partitioned).rows, operators)
    taps = choose_taps(program, placements, backend.fusions())
    for node, tap in taps.items():
        is_inside = (
            placements.get(tap.debug_handle, Placement()).is_delegated and not tap.is_model_output
        )
        if is_inside and not backend.has_int64 and tap.dtype == "int64" and not tap.is_symbolic:
            taps[node] = tap.model_copy(update={"is_narrowed": True})
    return taps


def build(
    store: Store,
    entry: str,
    backend: Backend,
    partitioner: Partitioner | None,
    program: Program,
    taps: dict[Node, Tap],
    passes: int = 1,
) -> Built:
    computed, own = output_positions(program), len(program.returned())
    tap_bytes = sum(planned_bytes(program, node) for node in taps)
    tap_positions = add_outputs(program, [_as_output(program, *pair) for pair in taps.items()])
    count = len(program.returned())
    edge = backend.to_edge(program.exported, partitioner)
    with store.draft() as draft:
        written = backend.write(edge, draft)
        built = Built(
            entry=entry,
            runnable=written.runnable,
            size_bytes=(draft / written.deployable).stat().st_size if written.deployable else None,
            is_delegated=written.is_delegated,
            is_stateful=bool(program.state),
            output_positions=tuple(position + own - count for position in computed),
            taps=tuple(taps.values()),
            tap_positions=tuple(position - count for position in tap_positions),
            passes=passes,
            tap_bytes=tap_bytes,
        )
        return store.commit(draft, built)


def _as_output(program: Program, node: Node, tap: Tap) -> Node:
    if tap.is_symbolic and node not in program.returned():
        return as_scalar_tensor(node)
    return as_int32(node) if tap.is_narrowed else node
