"""Runs torch.export, with the model's dynamic shapes, and gives the program a plain interface."""

import re

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    GuardOnDataDependentSymNode,
)

from opgap.tasks.compat.pytorch import UserError, combine_args, is_traceable_wrapper_subclass
from opgap.tasks.engine.export import fingerprint
from opgap.tasks.engine.export.scalars import take_numbers_as_tensors
from opgap.tasks.engine.model import provenance
from opgap.tasks.engine.model.dynamic import export_spec
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.failing import note_line, noting_restrictions
from opgap.tasks.engine.model.signature import Signature
from opgap.tasks.engine.model.state import state_restored
from opgap.tasks.graphs.layouts import lay_out
from opgap.tasks.graphs.saving import flatten_signature, input_values, size_bounds
from opgap.tasks.graphs.scalars import return_numbers_as_tensors

_REFUSALS = (UserError, ConstraintViolationError, ValueError)
_MOST_COMPLAINTS = 6
_DEPENDS_ON_DATA = (
    "The model decides something by a value or a size that depends on its data, which export cannot"
    " follow. Use torch.where or torch.cond, keep a mask at full size, or tell export what holds"
    " with torch._check(). Export says:"
)


def trace(
    module: torch.nn.Module, signature: Signature, cast_to: str | None = None
) -> ExportedProgram:
    def export(is_strict: bool) -> ExportedProgram:
        args, kwargs = signature.nest(signature.traced_example, cast_to)
        names = [argument.name for argument in signature.arguments]
        spec = None
        if signature.dims:
            by_position, by_name = signature.nest_plainly(
                export_spec(signature.dynamism, names, is_strict)
            )
            spec = combine_args(module, by_position, by_name)
        with provenance.keeping_helper_frames(), state_restored(module):
            return torch.export.export(module, args, kwargs, dynamic_shapes=spec)

    try:
        with noting_restrictions() as restrictions:
            return export(is_strict=True)
    except GuardOnDataDependentSymNode as error:
        raise ModelError(f"{_DEPENDS_ON_DATA}\n{str(error).splitlines()[0]}") from error
    except _REFUSALS as error:
        if not signature.dims or "Constraints violated" not in str(error):
            raise
        refusal = ModelError(_refusal_text(error))
        note_line(refusal, next(iter(restrictions), None))
        # Export cannot prove some things that are true. Every size is checked against eager.
        try:
            program = export(is_strict=False)
        except _REFUSALS:
            raise refusal from error
        if not _spans_the_bounds(program, signature):
            raise refusal from error
        return program


def _refusal_text(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines()[1:] if line.strip()]
    said = re.sub(
        r"The error above occurred.*", "", "\n".join(lines[:_MOST_COMPLAINTS]), flags=re.S
    )
    return (
        "The model does not export for every size in 'dims'. Narrow the bounds, list every"
        f" argument that varies in 'shapes', or write a multiple as 4*name. Export says:\n{said}"
    ).strip()


def _spans_the_bounds(program: ExportedProgram, signature: Signature) -> bool:
    for argument, value in zip(signature.arguments, input_values(program), strict=True):
        for axis, extent in argument.extents.items():
            least, most = (extent.at({extent.dim: it}) for it in signature.dims[extent.dim])
            low, high = size_bounds(program, value.shape[axis])
            # Export reasons from 2 upwards, and takes 1 on trust.
            if low > max(least, 2) or high != most:
                return False
    return True


def simplify_interface(
    program: ExportedProgram, signature: Signature, warnings: list[str], cast_to: str | None = None
) -> ExportedProgram:
    """Plain weights and flat arguments, in the forms that the runtime's binding can pass."""
    if any(map(is_traceable_wrapper_subclass, fingerprint.weights(program))):
        # A quantized weight of torchao's becomes plain tensors, and the operators that read them.
        program = program.run_decompositions({})
    _flatten(program)
    numbers = {
        position: argument
        for position, argument in enumerate(signature.arguments)
        if argument.number
    }
    if numbers:
        example = lay_out(signature.program_arguments, signature.traced_example, cast_to)
        bounds = {position: signature.number_bounds(it) for position, it in numbers.items()}
        program = take_numbers_as_tensors(program, bounds, example)
        _flatten(program)
        warnings.extend(
            f"ExecuTorch cannot take an int that varies, so the program takes '{argument.name}' as"
            " an int64 scalar tensor. In your own model, take a tensor and call .item()."
            for argument in numbers.values()
        )
    # torch cannot save a program that returns a SymBool.
    if return_numbers_as_tensors(program, lambda node: type(node.meta["val"]) is torch.SymBool):
        warnings.append("The model returns a Python bool, which the program returns as a tensor.")
    return program


def _flatten(program: ExportedProgram) -> None:
    flatten_signature(program)
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if isinstance(spec.arg, ConstantArgument) and isinstance(spec.arg.value, str):
            spec.arg.value = node.meta["val"] = None
