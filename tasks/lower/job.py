"""The lower stage's work."""

from collections.abc import Sequence

from executorch.exir.backend.partitioner import Partitioner
from torch.fx import Node

from opgap.artifacts.parquet import read_rows
from opgap.artifacts.placement import place_operators
from opgap.artifacts.results import PLAN, Built, Exported, Partitioned, Tap
from opgap.artifacts.store import Store
from opgap.artifacts.tables import PlanRow
from opgap.configs.errors import OpgapError
from opgap.configs.targets import Target
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import load_program
from opgap.tasks.lower.instrument import add_outputs
from opgap.tasks.lower.taps import choose_taps
from opgap.tasks.partition.plan import Plan, follow


class PlanMismatch(OpgapError):
    """The lowering did not follow the plan."""


def build_shipped(
    store: Store, entry: str, target: Target, exported: Exported, partitioned: Partitioned
) -> Built:
    backend = load_backend(target)
    plan = _read_plan(store, partitioned)

    def check(followed: Plan) -> None:
        places = ({(row.node_id, row.partition) for row in it.rows} for it in (plan, followed))
        if moved := sorted({node for node, _ in set.symmetric_difference(*places)}):
            raise PlanMismatch(
                f"{backend.title}'s partitioner did not repeat its plan: {', '.join(moved[:5])}"
                f" moved. Remove {store.uri(partitioned.entry)} and run the sweep again."
            )

    program = Program(load_program(store, partitioned.program, exported))
    return _build(store, entry, backend, follow(backend, plan, check), program, {})


def build_tapped(
    store: Store,
    entry: str,
    target: Target,
    exported: Exported,
    partitioned: Partitioned,
    only: Sequence[str] | None,
) -> Built:
    backend = load_backend(target, is_tapped=True)
    program = Program(load_program(store, partitioned.program, exported))
    taps = _all_taps(store, backend, program, partitioned)
    if only is not None:
        wanted = set(only)
        taps = {node: tap for node, tap in taps.items() if tap.node_id in wanted}
    partitioner = follow(backend, _read_plan(store, partitioned))
    return _build(store, entry, backend, partitioner, program, taps)


def list_taps(
    store: Store, target: Target, exported: Exported, partitioned: Partitioned
) -> list[Tap]:
    program = Program(load_program(store, partitioned.program, exported))
    return list(_all_taps(store, load_backend(target), program, partitioned).values())


def _read_plan(store: Store, partitioned: Partitioned) -> Plan:
    return Plan(read_rows(store.path(partitioned, PLAN), PlanRow), partitioned.decomposed)


def _all_taps(
    store: Store, backend: Backend, program: Program, partitioned: Partitioned
) -> dict[Node, Tap]:
    placements = place_operators(_read_plan(store, partitioned).rows)
    delegated = {handle for handle, place in placements.items() if place.partition is not None}
    return choose_taps(program, backend, delegated)


def _build(
    store: Store,
    entry: str,
    backend: Backend,
    partitioner: Partitioner | None,
    program: Program,
    taps: dict[Node, Tap],
) -> Built:
    computed = [i for i, value in enumerate(program.returned()) if isinstance(value, Node)]
    tap_positions = add_outputs(program, list(taps))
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
            output_positions=tuple(position - count for position in computed),
            taps=tuple(taps.values()),
            tap_positions=tuple(position - count for position in tap_positions),
        )
        return store.commit(draft, built)
