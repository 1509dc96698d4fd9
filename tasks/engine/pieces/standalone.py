"""Makes a piece of a model a model of its own, which is lowered and run like any other."""

import itertools
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from torch.fx import Node

from opgap.artifacts.files import CALIBRATION, EAGER_OUTPUTS, INPUTS, REFERENCE
from opgap.artifacts.records import Argument, Part
from opgap.artifacts.tables.rows import HandleRow
from opgap.artifacts.tables.tensors import TensorWriter
from opgap.configs.targets import FORWARD
from opgap.tasks.engine.handles.numbering import functionalize
from opgap.tasks.engine.handles.resolution import resolve
from opgap.tasks.engine.pieces.cutting import cut
from opgap.tasks.engine.tracing.eager import run_eager
from opgap.tasks.engine.tracing.state import seed_everything
from opgap.tasks.graphs.program import Evaluation, Program
from opgap.tasks.graphs.samples import Call, ModelData, Sample, write_samples
from opgap.tasks.graphs.saving import varying_axes
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import dtype_name, is_channels_last, lay_out, write_sequence

_MOST_CALIBRATION_SAMPLES = 16


def export_piece(
    whole: Program, model: ModelData, operators: Sequence[HandleRow], part: Part, folder: Path
) -> tuple[Program, list[HandleRow], dict[str, Any]]:
    """Its operators keep their handles, and its inputs are the float model's own tensors.

    Writes its samples and outputs. The last result has the facts that are not the model's.
    """
    piece, facts = cut(whole, part.handles), model.facts
    arguments = tuple(
        Argument(
            name=f"x{index}",
            dtype=dtype_name(node.meta["val"].dtype),
            channels_last=part.keeps_layouts and is_channels_last(node.meta["val"]),
        )
        for index, node in enumerate(piece.inputs)
    )

    def at_its_border(sample: Sample) -> Sample:
        seed_everything()
        evaluation = Evaluation(whole, sample[0].inputs)
        return [Call(FORWARD, lay_out(arguments, map(evaluation.value, piece.inputs)))]

    samples = [*map(at_its_border, model.samples(part.samples, size=part.fixed_size))]
    most = _MOST_CALIBRATION_SAMPLES * part.is_calibrated
    calibration = map(at_its_border, itertools.islice(model.calibration(part.fixed_size), most))
    counts = {
        "samples": write_samples(folder / INPUTS, samples),
        "calibration_samples": write_samples(folder / CALIBRATION, calibration),
        "resized_samples": 0,
    }
    shapes = tuple(None if part.fixed_size else _dynamic_axes(whole, node) for node in piece.inputs)
    example = lay_out(arguments, samples[0][0].inputs)
    traced = torch.export.export(
        piece.module, example, dynamic_shapes=shapes if any(shapes) else None
    )
    program, table = functionalize(traced), _table_of(operators, traced)
    resolve(program, table, [None] * len(program.outputs))
    with TensorWriter(folder / EAGER_OUTPUTS) as writer:
        for number, (call,) in enumerate(samples):
            outputs = run_eager(piece.module, call.inputs, {})
            write_sequence(writer, "output", number, (value for _, value in outputs))
    shutil.copy(folder / EAGER_OUTPUTS, folder / REFERENCE)
    own = {
        "arguments": arguments,
        "output_names": tuple(map(str, range(len(program.outputs)))),
        "inputs": facts.inputs.model_copy(update=counts),
        "is_symbolic": bool(traced.range_constraints),
    }
    return program, table, own | dict.fromkeys(("sizing", "diverging_module"))


def _dynamic_axes(whole: Program, node: Node) -> dict[int, Any] | None:
    axes = varying_axes(whole.exported, node.meta["val"])
    return {axis: Dim.AUTO(min=low, max=high) for axis, (low, high) in axes.items()} or None


def _table_of(rows: Sequence[HandleRow], traced: torch.export.ExportedProgram) -> list[HandleRow]:
    present = {get_tag(node, HANDLE) for node in Program(traced).calls}
    return [
        replace(row, origin=row.debug_handle)
        for row in rows
        if row.debug_handle in present and not row.expression
    ]
