"""Lowers a program along its plan, as it ships or with taps."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.fx import Node

from opgap.artifacts.facts import Interface, ModelFacts
from opgap.artifacts.records import Binary, Tap, Write
from opgap.artifacts.tables.placement import Placement
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.errors import OpgapError
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.lowering import only_program
from opgap.tasks.compat.exir import constant_methods_of
from opgap.tasks.engine.lower.instrument import (
    add_outputs,
    as_int32,
    dequantized,
    output_positions,
    return_buffers,
)
from opgap.tasks.engine.lower.sharing import reusing_edge
from opgap.tasks.engine.lower.tap_budget import divide, planned_bytes
from opgap.tasks.engine.lower.taps import choose_taps
from opgap.tasks.engine.partition.plan import Plan, Planners, follow
from opgap.tasks.graphs.fusions import Fusions
from opgap.tasks.graphs.nesting import declare_nesting
from opgap.tasks.graphs.operators import has_delegates
from opgap.tasks.graphs.program import Methods, Program, input_name
from opgap.tasks.graphs.scalars import as_scalar_tensor


class PlanMismatch(OpgapError):
    """The lowering did not follow the plan."""


@dataclass(frozen=True)
class Edge:
    """One method, lowered as far as `to_executorch`. Positions count back from its last output."""

    manager: EdgeProgramManager
    is_stateful: bool
    output_positions: Sequence[int | None]
    taps: Sequence[tuple[Tap, int]] = ()
    writes: Sequence[Write] = ()
    tap_bytes: int = 0


def build_shipped(
    backend: Backend, methods: Methods, facts: ModelFacts, plan: Plan, folder: Path
) -> Binary:
    def check(method: str, followed: Plan) -> None:
        both = plan.of_method(method).rows, followed.rows
        places = ({(row.node_id, row.partition) for row in rows} for rows in both)
        if moved := sorted({node for node, _ in set.symmetric_difference(*places)}):
            raise PlanMismatch(
                f"{backend.target.title}'s partitioner did not repeat its plan:"
                f" {', '.join(moved[:5])} moved. Run 'opgap rerun --from partition'."
            )

    edges = {}
    for name, program in methods.items():
        own = backend.for_method(name)
        planners = follow(own, program.exported, plan.of_method(name), partial(check, name))
        edges[name] = lower_method(own, program, planners, facts.interfaces[name])
    return finish(backend, edges, folder)


def build_tapped(
    backend: Backend,
    methods: Methods,
    facts: ModelFacts,
    operators: Sequence[HandleRow],
    plan: Plan,
    taps: dict[Node, Tap],
    folder: Path,
    budget: int,
    number: int = 0,
) -> Binary:
    """One pass's program, whose share of the taps takes at most `budget` bytes."""
    sizes = {node: planned_bytes(methods[tap.method], node) for node, tap in taps.items()}
    passes, edges = divide(sizes, budget), {}
    for name, program in methods.items():
        own = backend.for_method(name)
        edges[name] = lower_method(
            own,
            program,
            follow(own, program.exported, plan.of_method(name)),
            facts.interfaces[name],
            [(node, taps[node]) for node in passes[number] if taps[node].method == name],
            [row for row in operators if row.writes and row.method == name and not number],
        )
    return finish(backend, edges, folder).model_copy(update={"passes": len(passes)})


def all_taps(
    backend: Backend, methods: Methods, placements: dict[int, Placement]
) -> dict[Node, Tap]:
    taps = {}
    for name, program in methods.items():
        for node, tap in choose_taps(program, placements, backend.fusions() or Fusions()).items():
            place = placements.get(tap.debug_handle, Placement())
            is_inside = place.is_delegated and not (tap.is_model_output or tap.is_symbolic)
            is_narrowed = is_inside and not backend.has_int64 and tap.dtype == "int64"
            taps[node] = tap.model_copy(update={"method": name, "is_narrowed": is_narrowed})
    return taps


def lower_method(
    backend: Backend,
    program: Program,
    partitioner: Planners | None,
    interface: Interface,
    taps: Sequence[tuple[Node, Tap]] = (),
    writes: Sequence[HandleRow] = (),
) -> Edge:
    positions, own = output_positions(program, interface.written_inputs), len(program.returned())
    tap_bytes = sum(planned_bytes(program, node) for node, _ in taps)
    tap_positions = add_outputs(program, [_as_output(backend, program, *pair) for pair in taps])
    count = len(program.returned())
    with reusing_edge(backend.method, program.exported, program.returned()[own:]):
        manager = backend.to_edge(program.exported, partitioner)
    if interface.nesting and backend.purpose == "shipped":
        declare_nesting(only_program(manager), interface.nesting)
    buffers = return_buffers(only_program(manager), (str(row.writes) for row in writes))
    count += len(buffers)
    positions = [position and position + own - count for position in positions]
    places = dict(
        zip(map(input_name, interface.written_inputs[::-1]), positions[::-1], strict=False)
    )
    places |= {name: index - len(buffers) for index, name in enumerate(buffers)}
    return Edge(
        manager,
        bool(program.state),
        positions,
        [(tap, at - count) for (_, tap), at in zip(taps, tap_positions, strict=True)],
        [
            Write(method=row.method, name=row.writes, debug_handle=row.debug_handle, position=at)
            for row in writes
            if row.writes and (at := places.get(row.writes))
        ],
        tap_bytes,
    )


def finish(backend: Backend, edges: Mapping[str, Edge], folder: Path) -> Binary:
    programs = {name: only_program(edge.manager) for name, edge in edges.items()}
    is_delegated = any(has_delegates(it.graph_module) for it in programs.values())
    is_stateful = any(edge.is_stateful for edge in edges.values())
    if len(edges) == 1:
        written = backend.write(next(iter(edges.values())).manager, folder)
    else:
        unchecked = EdgeCompileConfig(_check_ir_validity=False)
        shares = is_stateful and not backend.own_lowering
        options = {"share_mutable_buffers": True} if shares else {}
        constants = dict(ChainMap(*(constant_methods_of(it.manager) for it in edges.values())))
        whole = EdgeProgramManager(programs, constants or None, unchecked)
        written = backend.write(whole, folder, **options)
    taps = [pair for edge in edges.values() for pair in edge.taps]
    return Binary(
        runnable=written.runnable,
        size_bytes=(folder / written.deployable).stat().st_size if written.deployable else None,
        is_delegated=is_delegated,
        is_stateful=is_stateful,
        output_positions=tuple(at for edge in edges.values() for at in edge.output_positions),
        writes=tuple(write for edge in edges.values() for write in edge.writes),
        taps=tuple(tap for tap, _ in taps),
        tap_positions=tuple(position for _, position in taps),
        tap_bytes=sum(edge.tap_bytes for edge in edges.values()),
        has_data=written.has_data,
        estimates=written.estimates,
    )


def _as_output(backend: Backend, program: Program, node: Node, tap: Tap) -> Node:
    if tap.is_symbolic and node not in program.returned():
        return as_scalar_tensor(node)
    if tap.scale is not None and not backend.returns_quantized:
        return dequantized(node)
    return as_int32(node) if tap.is_narrowed else node
