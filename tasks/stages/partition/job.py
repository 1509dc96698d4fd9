"""The partition stage's work."""

import gc
from itertools import chain, repeat
from typing import Any

from torch.export import ExportedProgram

from opgap.artifacts.files import ATEN_PROGRAM, PLAN
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Built, Partitioned
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.placement import decomposed_nodes
from opgap.artifacts.tables.rows import PlanRow
from opgap.configs.dims import Size
from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.lowering.building import build
from opgap.tasks.engine.partitioning.configured import digest_own_rules, load_rules
from opgap.tasks.engine.partitioning.partitioner import Stopped
from opgap.tasks.engine.partitioning.plan import Plan, Planner, plan_while_lowering
from opgap.tasks.engine.plan_notes import departure_of, plan_warnings
from opgap.tasks.engine.precision.converting import (
    Conversion,
    convert,
    needs_conversion,
    suit_runner,
)
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import read_program, save_program
from opgap.tasks.stages.loading import backend_of, load_program, model_of
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.workers.worker import pause


def digest_rules(stored: StoredCell) -> str:
    return digest_own_rules(stored.cell.target.rules)


def partition(stored: StoredCell, entry: str, fixed_size: Size | None, waits: bool) -> Any:
    """If it `waits`, it pauses with its result in the middle of the lowering. The lower stage then
    resumes it with the name of the shipped program, which it returns.
    """
    store, backend, operators = stored.store, backend_of(stored), stored.operators()
    rules, made = load_rules(backend.target.rules), _convert(stored, backend, fixed_size)
    # The float program's weights, which only reference cycles still hold.
    gc.collect()
    shipped_entry = ""

    def commit(plan: Plan) -> None:
        nonlocal shipped_entry
        write_rows(draft / PLAN, PlanRow, plan.rows)
        sizing = stored.exported.sizing if fixed_size else None
        partitioned = Partitioned(
            entry=entry,
            program=Stored(entry=entry if made.is_new else stored.handled.entry),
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
        store.commit(draft, partitioned)
        if not waits:
            raise Stopped(partitioned)
        shipped_entry = pause(partitioned)

    def lower(program: ExportedProgram, planner: Planner) -> Built:
        with store.draft() as folder:
            binary = build(backend, Program(program), planner, folder)
            return stored.commit(folder, Built, shipped_entry, binary)

    with store.draft() as draft:
        if made.is_new:
            save_program(made.program, draft)
        file = draft / ATEN_PROGRAM if made.is_new else store.path(stored.handled, ATEN_PROGRAM)
        copies = chain([made.program], map(read_program, repeat(file)))
        try:
            return plan_while_lowering(backend, copies, rules, operators, commit, lower)
        except Stopped as stopped:
            return stopped.args[0]


def _convert(stored: StoredCell, backend: Backend, fixed_size: Size | None) -> Conversion:
    target, handled = backend.target, stored.handled
    if needs_conversion(target, fixed_size):
        cast = stored.exported.casts.get(target.casts_to or "")
        program, model = load_program(stored, cast or stored.exported), model_of(stored)
        numbering = stored.operators(), handled.outputs
        made = convert(backend, program, model, *numbering, fixed_size, is_cast=bool(cast))
    else:
        made = Conversion(load_program(stored, handled), is_new=False)
    if target.device:
        suit_runner(made)
    return made
