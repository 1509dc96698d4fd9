"""Turns the model into the ATen program that a target lowers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.export import ExportedProgram

from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.dims import Size
from opgap.configs.errors import SettingError
from opgap.configs.targets import BackendTarget
from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.handles.numbering import functionalize
from opgap.tasks.engine.handles.resolution import mark_by_origin, resolve
from opgap.tasks.engine.precision.casting import cast_graph, cast_method
from opgap.tasks.engine.precision.overrides import overridden, precisions_of, unmatched_overrides
from opgap.tasks.engine.precision.quantize import quantize, quantized_weight_share
from opgap.tasks.engine.precision.specialize import specialize
from opgap.tasks.graphs.operators import base_name, is_compute
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.scalars import is_symbolic, return_numbers_as_tensors
from opgap.tasks.graphs.tags import INSERTED, ROLE, get_tag


@dataclass
class Conversion:
    program: ExportedProgram
    is_new: bool
    """If not, it is the reference program itself."""
    is_rewritten: bool = False
    quantized_weight_share: float | None = None
    warnings: list[str] = field(default_factory=list)


def needs_conversion(target: BackendTarget, quantizes: bool, fixed_size: Size | None) -> bool:
    """If not, the target lowers the reference program itself."""
    return bool(quantizes or target.casts_to or target.overrides or fixed_size)


def convert(
    backend: Backend,
    program: ExportedProgram,
    model: ModelData,
    operators: Sequence[HandleRow],
    outputs: Sequence[tuple[int, int] | None],
    quantizes: bool,
    fixed_size: Size | None = None,
    is_cast: bool = False,
) -> Conversion:
    """Like a user, from the program as it was first exported, which is what quantizers match."""
    target, facts, made = backend.target, model.facts, Conversion(program, is_new=True)
    size = fixed_size or (facts.sizing.traced if facts.sizing else None)
    example = model.first_inputs(0, target.casts_to, size)
    if target.overrides:
        mark_by_origin(program, operators)
        unmatched = unmatched_overrides(program, target)
        made.warnings += (f"overrides: no operator matches {text}." for text in unmatched)
    if fixed_size:
        program = specialize(program, facts.arguments, example)
    if target.casts_to and not is_cast:
        program = cast_graph(program, target.casts_to, example)
        made.warnings.append(
            f"There is no working model.{cast_method(target.casts_to)}(), so the float graph was"
            f" cast to {target.precision}, along with any deliberate casts to float32."
        )
    program = overridden(program, target, example)
    if precisions_of(target) and not (quantizes or target.casts_to):
        raise SettingError("The model comes quantized, so no override can change its precision.")
    if quantizes:
        quantized = quantize(program, backend, model.calibration(fixed_size), example)
        program, made.is_rewritten = (
            quantized.program,
            quantized.is_rewritten and not facts.is_random,
        )
    if made.is_rewritten:
        made.warnings.append(
            "prepare_pt2e changes this model's results before it quantizes anything."
        )
    functional = functionalize(program)
    resolve(functional, operators, outputs)
    made.program = functional.exported
    made.warnings += _extra_operators(functional)
    if target.is_quantized:
        made.quantized_weight_share = quantized_weight_share(functional)
    return made


def suit_runner(made: Conversion) -> None:
    if return_numbers_as_tensors(made.program, is_symbolic):
        made.is_new = True
        made.warnings.append(
            "A runner returns only tensors, so the program returns numbers as such."
        )


def _extra_operators(program: Program) -> list[str]:
    added = (node for node in program.calls if get_tag(node, ROLE) == INSERTED and is_compute(node))
    names = sorted({base_name(node) for node in added} - {"_to"})
    return (
        [f"At this precision the model has extra operators: {', '.join(names)}."] if names else []
    )
