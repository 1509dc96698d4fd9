"""The partition stage's work."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, repeat

from opgap.artifacts.parquet import read_rows, write_rows
from opgap.artifacts.placement import decomposed_nodes
from opgap.artifacts.report import Departure
from opgap.artifacts.results import (
    ATEN_PROGRAM,
    HANDLES,
    PLAN,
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
from opgap.tasks.graphs.saving import read_program, save_program
from opgap.tasks.partition.configured import load_rules, recipe
from opgap.tasks.partition.converting import convert
from opgap.tasks.partition.plan import make_plan

_MOST_REASONS = 2


def partition(
    store: Store,
    entry: str,
    target: Target,
    exported: Exported,
    handled: Handled,
    fixed_size: Size | None,
) -> Partitioned:
    backend = load_backend(target, is_dynamic=exported.is_symbolic)
    operators = read_rows(store.path(handled, HANDLES), HandleRow)
    rules = load_rules(target.rules)
    made = convert(store, backend, exported, handled, operators, fixed_size)
    program, warnings = made.program, made.warnings
    if exported.sizing and fixed_size:
        warnings.append(_fixed_sizes_note(backend, exported.sizing))
    with store.draft() as draft:
        if made.is_new:
            save_program(program, draft)
        file = draft / ATEN_PROGRAM if made.is_new else store.path(handled, ATEN_PROGRAM)
        plan = make_plan(
            backend, chain([program], map(read_program, repeat(file))), rules, operators
        )
        write_rows(draft / PLAN, PlanRow, plan.rows)
        partitions = len({row.partition for row in plan.rows} - {None})
        warnings += (f"keep_on_cpu: no operator matches {text}." for text in plan.unmatched)
        if target.delegates and not partitions:
            warnings.append(
                f"Nothing was delegated, so portable kernels ran it all.{_main_reasons(plan.rows)}"
            )
        result = Partitioned(
            entry=entry,
            program=Stored(entry=entry if made.is_new else handled.entry),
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
        return store.commit(draft, result)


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
