"""The partition stage's work."""

import gc
from collections import Counter
from collections.abc import Sequence
from itertools import chain, repeat

from torch.export import ExportedProgram

from opgap.artifacts.parquet import read_rows, write_rows
from opgap.artifacts.placement import decomposed_nodes
from opgap.artifacts.report import Departure
from opgap.artifacts.results import (
    ATEN_PROGRAM,
    HANDLES,
    PLAN,
    Built,
    Exported,
    Handled,
    Partitioned,
    Sizing,
)
from opgap.artifacts.store import Store, Stored
from opgap.artifacts.tables import HandleRow, PlanRow
from opgap.artifacts.wording import reason_text, short_op, sizes_text
from opgap.configs.dims import Size
from opgap.configs.targets import Target
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.cure.applying import script_lines
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import read_program, save_program
from opgap.tasks.lower.job import build
from opgap.tasks.partition.configured import load_rules, recipe
from opgap.tasks.partition.context.partitioner import Stopped
from opgap.tasks.partition.converting import Conversion, convert
from opgap.tasks.partition.plan import Plan, Planner, plan_while_lowering
from opgap.tasks.workers.worker import hand_over

_MOST_REASONS = 2


def partition(
    store: Store,
    entry: str,
    target: Target,
    exported: Exported,
    handled: Handled,
    fixed_size: Size | None,
    shipped_entry: str | None = None,
) -> Partitioned | Built:
    """With `shipped_entry`, it hands its own result over, and finishes the lowering as well."""
    backend = load_backend(target, is_dynamic=exported.is_symbolic)
    operators = read_rows(store.path(handled, HANDLES), HandleRow)
    rules = load_rules(target.rules)
    made = convert(store, backend, exported, handled, operators, fixed_size)
    # The float program's weights, which only reference cycles still hold.
    gc.collect()
    if exported.sizing and fixed_size:
        made.warnings.append(_fixed_sizes_note(backend, exported.sizing))

    def commit(plan: Plan) -> None:
        write_rows(draft / PLAN, PlanRow, plan.rows)
        program = Stored(entry=entry if made.is_new else handled.entry)
        result = store.commit(
            draft, _summary(store, entry, backend, program, made, plan, fixed_size)
        )
        if shipped_entry is None:
            raise Stopped(result)
        hand_over(result)

    def lower(program: ExportedProgram, planner: Planner) -> Built:
        return build(store, shipped_entry or "", backend, planner, Program(program), {})

    with store.draft() as draft:
        if made.is_new:
            save_program(made.program, draft)
        file = draft / ATEN_PROGRAM if made.is_new else store.path(handled, ATEN_PROGRAM)
        copies = chain([made.program], map(read_program, repeat(file)))
        try:
            return plan_while_lowering(backend, copies, rules, operators, commit, lower)
        except Stopped as stopped:
            partitioned: Partitioned = stopped.args[0]
            return partitioned


def _summary(
    store: Store,
    entry: str,
    backend: Backend,
    program: Stored,
    made: Conversion,
    plan: Plan,
    fixed_size: Size | None,
) -> Partitioned:
    partitions = len({row.partition for row in plan.rows} - {None})
    warnings = [*made.warnings]
    warnings += (f"keep_on_cpu: no operator matches {text}." for text in plan.unmatched)
    if backend.target.delegates and not partitions:
        warnings.append(
            f"Nothing was delegated, so portable kernels ran it all.{_main_reasons(plan.rows)}"
        )
    return Partitioned(
        entry=entry,
        program=program,
        partitions=partitions,
        border_bytes=sum(row.border_bytes for row in plan.rows),
        decomposed=tuple(plan.decomposed),
        splits_operators=bool(decomposed_nodes(plan.rows)),
        departure=_departure(store, backend, plan.rows),
        fixed_size=fixed_size,
        is_rewritten=made.is_rewritten,
        quantized_weight_share=made.quantized_weight_share,
        warnings=tuple(warnings),
    )


def _fixed_sizes_note(backend: Backend, sizing: Sizing) -> str:
    return (
        f"{backend.title} cannot do dynamic shapes, so it got one program for each of the fixed"
        f" sizes {sizes_text(sizing.fixed)}. Choose others with 'sizes'."
    )


def _main_reasons(plan: Sequence[PlanRow]) -> str:
    own = [row for row in plan if row.is_own]
    rows = [row for row in own if row.rule] or [row for row in own if row.is_compute] or own
    first_with = {row.reason: row for row in reversed(rows)}
    common = Counter(row.reason for row in rows).most_common(_MOST_REASONS)
    shown = [row for row in rows if any(first_with[reason] is row for reason, _ in common)]
    return "".join(f" For {short_op(row.op)}, {reason_text(row)}." for row in shown)


def _departure(store: Store, backend: Backend, plan: Sequence[PlanRow]) -> Departure | None:
    withdrawn = [row for row in plan if row.rule]
    if backend.target.overrides:
        return Departure(
            summary="Overrides changed some operators, so this is not the stock program.",
            recipe=script_lines(store, backend.target, backend.is_dynamic),
        )
    if not withdrawn:
        return None
    rules = ", ".join(dict.fromkeys(str(row.rule) for row in withdrawn))
    operators = {row.debug_handle for row in withdrawn if not row.inserted}
    what = f"{len(operators)} operator(s)" if operators else "conversions"
    return Departure(
        summary=f"Rules moved {what} to the CPU ({rules}), so this is not the stock program.",
        recipe=recipe(backend.target.rules, backend.partitioner_code()),
    )
