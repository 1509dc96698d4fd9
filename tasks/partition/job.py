"""The partition stage's work."""

from opgap.artifacts.parquet import read_rows, write_rows
from opgap.artifacts.results import (
    CALIBRATION,
    HANDLES,
    INPUTS,
    PLAN,
    Exported,
    Handled,
    Partitioned,
)
from opgap.artifacts.store import Store, Stored
from opgap.artifacts.tables import HandleRow, PlanRow
from opgap.configs.targets import Target
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.graphs.operators import base_name, is_compute
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import load_program, save_program
from opgap.tasks.graphs.tags import INSERTED, ROLE, get_tag
from opgap.tasks.graphs.tensors import read_inputs
from opgap.tasks.handles.numbering import functionalize
from opgap.tasks.handles.resolution import resolve
from opgap.tasks.partition.half import cast_to_half
from opgap.tasks.partition.plan import make_plan
from opgap.tasks.partition.quantize import Converted, quantize


def partition(
    store: Store, entry: str, target: Target, exported: Exported, handled: Handled
) -> Partitioned:
    backend = load_backend(target)
    warnings: list[str] = []
    is_rewritten = False
    with store.draft() as draft:
        if target.precision == "fp32":
            holder, program = handled.entry, load_program(store, handled, exported)
        else:
            converted = _convert(store, backend, exported)
            is_rewritten = converted.is_rewritten and not exported.is_random
            functional = functionalize(converted.program)
            resolve(functional, read_rows(store.path(handled, HANDLES), HandleRow), handled.outputs)
            warnings += _extra_operators(functional)
            holder, program = entry, functional.exported
            save_program(program, draft)
        plan = make_plan(backend, program)
        write_rows(draft / PLAN, PlanRow, plan)
        partitions = len({row.partition for row in plan} - {None})
        if is_rewritten:
            warnings.append(
                "prepare_pt2e changes this model's results before it quantizes anything."
            )
        if target.delegates and not partitions:
            warnings.append(f"{backend.title} delegated nothing, so portable kernels ran it all.")
        if target.precision == "fp16" and exported.half is None:
            warnings.append(
                "There is no working model.half(), so the float graph was cast to fp16, along with"
                " any deliberate casts to float32."
            )
        result = Partitioned(
            entry=entry,
            program=Stored(entry=holder),
            partitions=partitions,
            is_rewritten=is_rewritten,
            warnings=tuple(warnings),
        )
        return store.commit(draft, result)


def _convert(store: Store, backend: Backend, exported: Exported) -> Converted:
    """From the program as first exported, like a user: quantizers match those operators."""
    is_half = not backend.target.is_quantized
    if is_half and exported.half:
        return Converted(load_program(store, exported.half, exported))
    program = load_program(store, exported, exported)
    (example,) = read_inputs(store.path(exported, INPUTS), exported.arguments, 1, is_half)
    if is_half:
        return Converted(cast_to_half(program, example))
    name, count = CALIBRATION, exported.inputs.calibration_samples
    if not count:
        name, count = INPUTS, exported.inputs.samples
    calibration = read_inputs(store.path(exported, name), exported.arguments, count)
    return quantize(program, backend.quantizer(), calibration, example)


def _extra_operators(program: Program) -> list[str]:
    added = (node for node in program.calls if get_tag(node, ROLE) == INSERTED and is_compute(node))
    names = sorted({base_name(node) for node in added} - {"_to"})
    return (
        [f"At this precision the model has extra operators: {', '.join(names)}."] if names else []
    )
