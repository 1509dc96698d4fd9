"""Turns the model into the ATen program that a target lowers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from opgap.artifacts.facts import Argument
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.backend_target import BackendTarget
from opgap.configs.dims import Size
from opgap.configs.errors import SettingError
from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.handles.numbering import functionalize
from opgap.tasks.engine.handles.resolution import mark_by_origin, resolve
from opgap.tasks.engine.quantize.casting import cast_graph, cast_method
from opgap.tasks.engine.quantize.overrides import overridden, unmatched_overrides
from opgap.tasks.engine.quantize.quantize import quantize_methods, quantized_weight_share
from opgap.tasks.engine.quantize.specialize import specialize
from opgap.tasks.graphs.operators import base_name, is_compute
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.saving import export_again
from opgap.tasks.graphs.scalars import is_symbolic, return_numbers_as_tensors
from opgap.tasks.graphs.tags import INSERTED, ROLE, get_tag


@dataclass
class Conversion:
    programs: dict[str, ExportedProgram]
    is_new: bool
    """If not, it is the reference program itself."""
    is_rewritten: bool = False
    quantized_weight_share: float | None = None
    warnings: list[str] = field(default_factory=list)


def needs_conversion(target: BackendTarget, quantizes: bool, fixed_size: Size | None) -> bool:
    """If not, the target lowers the reference program itself."""
    return any((quantizes, target.casts_to, target.overrides, target.contiguous_inputs, fixed_size))


def convert(
    backend: Backend,
    programs: Mapping[str, ExportedProgram],
    model: ModelData,
    operators: Sequence[HandleRow],
    outputs: Sequence[tuple[int, int] | None],
    quantizes: bool,
    fixed_size: Size | None = None,
    is_cast: bool = False,
    weights: Path | None = None,
) -> Conversion:
    """Like a user, from the programs as they were first exported, which quantizers match."""
    target, facts, made = backend.target, model.facts, Conversion({**programs}, is_new=True)
    examples = {name: model.example(name, target.casts_to, fixed_size) for name in programs}
    tables = {name: [row for row in operators if row.method == name] for name in programs}
    if target.overrides:
        for name, program in programs.items():
            mark_by_origin(program, tables[name])
        unmatched = unmatched_overrides(programs.values(), target)
        made.warnings += (f"overrides: no operator matches {text}." for text in unmatched)
    dtype = None if is_cast else target.casts_to
    for name, program in programs.items():
        arguments = facts.interfaces[name].arguments if fixed_size else None
        made.programs[name] = _in_float(program, target, examples[name], arguments, dtype)
    if dtype:
        made.warnings.append(
            f"There is no export of model.{cast_method(dtype)}(), so the float graph was"
            f" cast to {target.precision}, along with any deliberate casts to float32."
        )
    if (target.precision_overrides or weights) and not (quantizes or target.casts_to):
        raise SettingError("The model comes quantized, so no override can change its precision.")
    if quantizes:
        calibration = partial(model.calibration, fixed_size, target.spares_samples)
        made.programs, is_rewritten = quantize_methods(
            made.programs, backend, calibration, examples, facts.state, weights
        )
        made.is_rewritten = is_rewritten and not facts.is_random
    functional = {name: functionalize(program) for name, program in made.programs.items()}
    for name, it in functional.items():
        resolve(it, tables[name], outputs[facts.outputs_of(name)])
        made.programs[name] = it.exported
    if target.is_quantized:
        made.quantized_weight_share = quantized_weight_share(functional.values())
    made.warnings += _quantizer_warnings(made, backend)
    made.warnings += _extra_operators(functional.values())
    return made


def _in_float(
    program: ExportedProgram,
    target: BackendTarget,
    example: tuple[Any, ...],
    to_fix: Sequence[Argument] | None,
    dtype: str | None,
) -> ExportedProgram:
    """What comes before quantization. With arguments `to_fix`, at the example's size alone."""
    if target.contiguous_inputs:
        program = export_again(program.module(check_guards=False), program, example)
    program = program if to_fix is None else specialize(program, to_fix, example)
    return overridden(cast_graph(program, dtype, example) if dtype else program, target, example)


def _quantizer_warnings(made: Conversion, backend: Backend) -> Iterator[str]:
    if made.is_rewritten:
        yield "prepare_pt2e changes this model's results before it quantizes anything."
    if backend.steps.quantize_weights and not made.quantized_weight_share:
        yield (
            "No layer was quantized. This precision only quantizes linear layers whose number of"
            " input features is a multiple of 'group_size'."
        )


def suit_runner(made: Conversion) -> None:
    changed = [return_numbers_as_tensors(it, is_symbolic) for it in made.programs.values()]
    if any(changed):
        made.is_new = True
        made.warnings.append(
            "A runner returns only tensors, so the program returns each number as a scalar tensor."
        )


def _extra_operators(programs: Iterable[Program]) -> list[str]:
    calls = (node for program in programs for node in program.calls)
    added = (node for node in calls if get_tag(node, ROLE) == INSERTED and is_compute(node))
    names = sorted({base_name(node) for node in added} - {"_to"})
    return (
        [f"At this precision the model has extra operators: {', '.join(names)}."] if names else []
    )
