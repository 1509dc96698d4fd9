"""Turns the model into the ATen program that a target lowers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.export import ExportedProgram

from opgap.artifacts.results import INPUTS, Exported, Handled
from opgap.artifacts.store import Store
from opgap.artifacts.tables import HandleRow
from opgap.configs.dims import Size
from opgap.tasks.backends.base import Backend
from opgap.tasks.cure.applying import overridden, unmatched_overrides
from opgap.tasks.graphs.operators import base_name, is_compute
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import load_program
from opgap.tasks.graphs.scalars import is_symbolic, return_numbers_as_tensors
from opgap.tasks.graphs.sizes import read_inputs
from opgap.tasks.graphs.tags import INSERTED, ROLE, get_tag
from opgap.tasks.handles.numbering import functionalize
from opgap.tasks.handles.resolution import mark_by_origin, resolve
from opgap.tasks.partition.half import cast_to_half
from opgap.tasks.partition.quantize import quantize, quantized_weight_share
from opgap.tasks.partition.specialize import specialize


@dataclass
class Conversion:
    program: ExportedProgram
    is_new: bool
    """If not, it is the reference program itself."""
    is_rewritten: bool = False
    quantized_weight_share: float | None = None
    warnings: list[str] = field(default_factory=list)


def convert(
    store: Store,
    backend: Backend,
    exported: Exported,
    handled: Handled,
    operators: Sequence[HandleRow],
    fixed_size: Size | None,
) -> Conversion:
    target = backend.target
    if target.is_quantized or target.casts_to_half or target.overrides or fixed_size:
        made = _from_first_export(store, backend, exported, operators, fixed_size)
        functional = functionalize(made.program)
        resolve(functional, operators, handled.outputs)
        made.program = functional.exported
        made.warnings += _extra_operators(functional)
        if target.is_quantized:
            made.quantized_weight_share = quantized_weight_share(functional)
    else:
        made = Conversion(load_program(store, handled, exported), is_new=False)
    if target.device and return_numbers_as_tensors(made.program, is_symbolic):
        made.is_new = True
        made.warnings.append(
            "A runner returns only tensors, so the program returns numbers as such."
        )
    return made


def _from_first_export(
    store: Store,
    backend: Backend,
    exported: Exported,
    operators: Sequence[HandleRow],
    fixed_size: Size | None,
) -> Conversion:
    """Like a user, since quantizers match the operators as they were first exported."""
    target, arguments = backend.target, exported.arguments
    half = exported.half if target.casts_to_half else None
    made = Conversion(load_program(store, half or exported, exported), is_new=True)
    size = fixed_size or (exported.sizing.traced if exported.sizing else None)
    (example,) = read_inputs(
        store.path(exported, INPUTS), arguments, [0], target.casts_to_half, size
    )
    if target.overrides:
        mark_by_origin(made.program, operators)
        unmatched = unmatched_overrides(made.program, target)
        made.warnings += (f"overrides: no operator matches {text}." for text in unmatched)
    if fixed_size:
        made.program = specialize(made.program, arguments, example)
    if target.casts_to_half and not half:
        made.program = cast_to_half(made.program, example)
        made.warnings.append(
            "There is no working model.half(), so the float graph was cast to fp16, along with"
            " any deliberate casts to float32."
        )
    made.program = overridden(made.program, target, example)
    if target.is_quantized:
        name, samples = exported.calibration
        calibration = read_inputs(store.path(exported, name), arguments, samples, size=fixed_size)
        quantized = quantize(made.program, backend, calibration, example)
        made.program = quantized.program
        made.is_rewritten = quantized.is_rewritten and not exported.is_random
    if made.is_rewritten:
        made.warnings.append(
            "prepare_pt2e changes this model's results before it quantizes anything."
        )
    return made


def _extra_operators(program: Program) -> list[str]:
    added = (node for node in program.calls if get_tag(node, ROLE) == INSERTED and is_compute(node))
    names = sorted({base_name(node) for node in added} - {"_to"})
    return (
        [f"At this precision the model has extra operators: {', '.join(names)}."] if names else []
    )
