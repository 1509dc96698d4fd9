"""The partition stage's work."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, repeat

from opgap.artifacts.parquet import read_rows, write_rows
from opgap.artifacts.placement import decomposed_nodes
from opgap.artifacts.report import Departure
from opgap.artifacts.results import (
    ATEN_PROGRAM,
    CALIBRATION,
    HANDLES,
    INPUTS,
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
from opgap.tasks.graphs.operators import base_name, is_compute
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import load_program, read_program, save_program
from opgap.tasks.graphs.scalars import is_symbolic, return_numbers_as_tensors
from opgap.tasks.graphs.sizes import read_inputs
from opgap.tasks.graphs.tags import INSERTED, ROLE, get_tag
from opgap.tasks.handles.numbering import functionalize
from opgap.tasks.handles.resolution import resolve
from opgap.tasks.partition.configured import load_rules, recipe
from opgap.tasks.partition.half import cast_to_half
from opgap.tasks.partition.plan import make_plan
from opgap.tasks.partition.quantize import Converted, quantize
from opgap.tasks.partition.specialize import specialize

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
    warnings = (
        [_fixed_sizes_note(backend, exported.sizing)] if exported.sizing and fixed_size else []
    )
    is_rewritten = False
    operators = read_rows(store.path(handled, HANDLES), HandleRow)
    rules = load_rules(target.rules)
    with store.draft() as draft:
        if not (target.is_quantized or target.casts_to_half or fixed_size):
            holder, program = handled.entry, load_program(store, handled, exported)
        else:
            converted = _convert(store, backend, exported, fixed_size)
            is_rewritten = converted.is_rewritten and not exported.is_random
            functional = functionalize(converted.program)
            resolve(functional, operators, handled.outputs)
            warnings += _extra_operators(functional)
            holder, program = entry, functional.exported
        if target.device and return_numbers_as_tensors(program, is_symbolic):
            holder = entry
            warnings.append(
                "A runner returns only tensors, so its program returns numbers as such."
            )
        if holder == entry:
            save_program(program, draft)
        file = draft / ATEN_PROGRAM if holder == entry else store.path(handled, ATEN_PROGRAM)
        plan = make_plan(
            backend, chain([program], map(read_program, repeat(file))), rules, operators
        )
        write_rows(draft / PLAN, PlanRow, plan.rows)
        partitions = len({row.partition for row in plan.rows} - {None})
        warnings += (f"keep_on_cpu: no operator matches {text}." for text in plan.unmatched)
        if is_rewritten:
            warnings.append(
                "prepare_pt2e changes this model's results before it quantizes anything."
            )
        if target.delegates and not partitions:
            warnings.append(
                f"Nothing was delegated, so portable kernels ran it all.{_main_reasons(plan.rows)}"
            )
        if target.casts_to_half and exported.half is None:
            warnings.append(
                "There is no working model.half(), so the float graph was cast to fp16, along with"
                " any deliberate casts to float32."
            )
        result = Partitioned(
            entry=entry,
            program=Stored(entry=holder),
            partitions=partitions,
            border_bytes=sum(row.border_bytes for row in plan.rows),
            decomposed=tuple(plan.decomposed),
            splits_operators=bool(decomposed_nodes(plan.rows)),
            departure=_departure(backend, plan.rows),
            fixed_size=fixed_size,
            is_rewritten=is_rewritten,
            warnings=tuple(warnings),
        )
        return store.commit(draft, result)


def _convert(
    store: Store, backend: Backend, exported: Exported, fixed_size: Size | None
) -> Converted:
    """From the program as first exported, like a user: quantizers match those operators."""
    is_half = backend.target.casts_to_half
    if is_half and exported.half:
        return Converted(load_program(store, exported.half, exported))
    program, arguments = load_program(store, exported, exported), exported.arguments
    size = fixed_size or (exported.sizing.traced if exported.sizing else None)
    (example,) = read_inputs(store.path(exported, INPUTS), arguments, [0], is_half, size)
    if fixed_size:
        program = specialize(program, arguments, example)
    if not backend.target.is_quantized:
        return Converted(cast_to_half(program, example) if is_half else program)
    name, count = CALIBRATION, exported.inputs.calibration_samples
    if not count:
        name, count = INPUTS, exported.inputs.samples
    calibration = read_inputs(store.path(exported, name), arguments, range(count), size=fixed_size)
    return quantize(program, backend, calibration, example)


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


def _departure(backend: Backend, plan: Sequence[PlanRow]) -> Departure | None:
    withdrawn = [row for row in plan if row.rule]
    if not withdrawn:
        return None
    rules = ", ".join(dict.fromkeys(str(row.rule) for row in withdrawn))
    operators = {row.debug_handle for row in withdrawn if not row.inserted}
    what = f"{len(operators)} operator(s)" if operators else "conversions"
    return Departure(
        summary=f"Rules moved {what} to the CPU ({rules}), so this is not the stock program.",
        recipe=recipe(backend.target.rules, backend.partitioner_code()),
    )


def _extra_operators(program: Program) -> list[str]:
    added = (node for node in program.calls if get_tag(node, ROLE) == INSERTED and is_compute(node))
    names = sorted({base_name(node) for node in added} - {"_to"})
    return (
        [f"At this precision the model has extra operators: {', '.join(names)}."] if names else []
    )
