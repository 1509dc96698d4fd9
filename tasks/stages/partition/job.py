"""The partition stage's work."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from opgap.artifacts.files import PLAN
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Built, Partitioned
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.placement import decomposed_nodes
from opgap.artifacts.tables.rows import PlanRow
from opgap.configs.dims import Size
from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.lower.building import Edge, finish, lower_method
from opgap.tasks.engine.lower.sharing import keeping_edge
from opgap.tasks.engine.partition.configured import digest_own_rules, load_rules
from opgap.tasks.engine.partition.notes import departure_of, plan_warnings
from opgap.tasks.engine.partition.partitioner import Stopped
from opgap.tasks.engine.partition.plan import Plan, Planners, plan_while_lowering
from opgap.tasks.engine.quantize.converting import Conversion, suit_runner
from opgap.tasks.graphs import forks
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import (
    file_of,
    flatten_signature,
    read_program,
    save_methods,
    without_unread_values,
)
from opgap.tasks.stages.loading import backend_of, converted, recorded_steps_of
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.stages.tapping import begin_first_pass
from opgap.tasks.workers.worker import pause


def digest_rules(stored: StoredCell) -> str:
    return digest_own_rules(stored.cell.target.rules)


def partition(
    stored: StoredCell, entry: str, fixed_size: Size | None, waits: bool, shares_edge: bool
) -> Any:
    """If it `waits`, it pauses with its result in the middle of the lowering, and finishes that as
    the job for the shipped program. If it `shares_edge`, it stays for the tapped program's job,
    which it begins meanwhile if a core is free.
    """
    is_beside = waits and shares_edge and stored.processes > 1
    with stored.store.draft() if is_beside else contextlib.nullcontext() as tapped:
        result = _partition(stored, entry, fixed_size, waits, shares_edge, tapped)
        if not shares_edge:
            return result
        # The shipped program's bytes, which only reference cycles still hold.
        gc.collect()
        return pause(result)()


def _partition(
    stored: StoredCell,
    entry: str,
    fixed_size: Size | None,
    waits: bool,
    shares_edge: bool,
    tapped: Path | None,
) -> Any:
    store, backend, operators = stored.store, backend_of(stored), stored.operators()
    rules, made = load_rules(backend.target.rules), _converted(stored, backend, fixed_size)
    # The float program's weights, which only reference cycles still hold.
    gc.collect()
    shipped_entry, plans = "", dict[str, Plan]()

    def commit(method: str, own: Plan) -> None:
        nonlocal shipped_entry
        plans[method] = own
        if len(plans) < len(made.programs):
            return
        plan = Plan.of_methods(plans)
        write_rows(draft / PLAN, PlanRow, plan.rows)
        sizing = stored.exported.sizing if fixed_size else None
        tuned = backend.target.weights
        partitioned = Partitioned(
            entry=entry,
            program=Stored(entry=entry if made.is_new else stored.handled.entry),
            weights=Stored(entry=tuned.stored) if tuned and tuned.stored else None,
            partitions=len({row.partition for row in plan.rows} - {None}),
            border_bytes=sum(row.border_bytes for row in plan.rows),
            decomposed=tuple(plan.decomposed),
            splits_operators=bool(decomposed_nodes(plan.rows)),
            departure=departure_of(backend, plan.rows),
            fixed_size=fixed_size,
            is_rewritten=made.is_rewritten,
            quantized_weight_share=made.quantized_weight_share,
            warnings=(*made.warnings, *plan_warnings(backend, plan, sizing)),
        )
        saved()
        store.commit(draft, partitioned)
        if not waits:
            raise Stopped(partitioned)
        planned, shipped_entry = pause(partitioned).args
        if tapped:
            begin_first_pass(planned, tapped)

    def lower(index: int, method: str) -> Edge:
        path_of = draft.joinpath if made.is_new else partial(store.path, stored.handled)
        read = partial(read_program, path_of, file_of(index))
        return plan_while_lowering(
            backend.for_method(method),
            _copies(made.programs[method], saved, read),
            rules,
            operators,
            partial(commit, method),
            partial(lower_once, method),
        )

    def lower_once(method: str, program: ExportedProgram, planner: Planners) -> Edge:
        own, interface = backend.for_method(method), stored.exported.interfaces[method]
        keeps = shares_edge and _has_only_stock_partitioners(stored)
        with keeping_edge(method, program) if keeps else contextlib.nullcontext():
            return lower_method(own, Program(program), planner, interface)

    with store.draft() as draft:
        saved = _begin_saving(
            made, partial(_converted, stored, backend, fixed_size), draft, stored.processes
        )
        try:
            edges = {method: lower(index, method) for index, method in enumerate(made.programs)}
        except Stopped as stopped:
            return stopped.args[0]
    with store.draft() as folder:
        return stored.commit(folder, Built, shipped_entry, finish(backend, edges, folder))


def _has_only_stock_partitioners(stored: StoredCell) -> bool:
    """Another may rewrite the graph on its way to the edge program."""
    methods = recorded_steps_of(stored).methods if stored.lowering.recorded else ()
    own = stored.cell.backend.partitioner_class
    return all(len(it.partitioners) == 1 and it.partitioner_classes[0] == own for it in methods)


def _converted(stored: StoredCell, backend: Backend, fixed_size: Size | None) -> Conversion:
    made = converted(stored, backend, fixed_size)
    if backend.target.device and not stored.lowering.ships_as_made:
        suit_runner(made)
    return made


def _begin_saving(
    made: Conversion, again: Callable[[], Conversion], folder: Path, processes: int
) -> Callable[[], None]:
    """What it returns waits for the files. The lowering may change the programs meanwhile."""

    def save(own: Conversion) -> None:
        with without_unread_values(own.programs.values()):
            save_methods(own.programs, folder)

    if not made.is_new:
        return lambda: None
    for program in made.programs.values():
        flatten_signature(program)
    return forks.begin(partial(save, made), processes, lambda: save(again()))


def _copies(
    first: ExportedProgram, saved: Callable[[], None], read: Callable[[], ExportedProgram]
) -> Iterator[ExportedProgram]:
    yield first
    saved()
    while True:
        yield read()
