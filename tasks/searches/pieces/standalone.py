"""Makes a piece of a model a model of its own, which is lowered and run like any other."""

import itertools
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule, Node

from opgap.artifacts.facts import Argument, Interface
from opgap.artifacts.files import CALIBRATION, EAGER_OUTPUTS, INPUTS, REFERENCE
from opgap.artifacts.records import PieceSpec
from opgap.artifacts.tables.rows import HandleRow
from opgap.artifacts.tables.tensors import TensorWriter
from opgap.configs.targets import FORWARD
from opgap.tasks.engine.handles.numbering import functionalize
from opgap.tasks.engine.handles.resolution import resolve
from opgap.tasks.engine.model.eager import run_graphs
from opgap.tasks.engine.model.state import seed_everything
from opgap.tasks.graphs.evaluation import Evaluation, State
from opgap.tasks.graphs.layouts import lay_out, layout_of
from opgap.tasks.graphs.operators import is_loop
from opgap.tasks.graphs.program import Methods, Program
from opgap.tasks.graphs.samples import Call, ModelData, Sample, first_of_each_method, write_samples
from opgap.tasks.graphs.saving import varying_axes
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import dtype_name, write_sequence
from opgap.tasks.searches.pieces.cutting import Piece, cut, written_in

_MOST_CALIBRATION_SAMPLES = 16
_MOST_STEPS = 64


def export_piece(
    whole: Methods, model: ModelData, operators: Sequence[HandleRow], part: PieceSpec, folder: Path
) -> tuple[Methods, list[HandleRow], dict[str, Any]]:
    """Its operators keep their handles, and its inputs are the float model's own tensors.

    Writes its samples and outputs. The last result has the facts that are not the model's.
    """
    pieces, state = _cut_each(whole, operators, part.handles)
    # Alone, a method is lowered under the usual name, as a repro script has it.
    names = {name: name if len(pieces) > 1 else FORWARD for name in pieces}
    arguments = {
        name: _arguments(piece, model.facts.interfaces[name], part.keeps_layouts)
        for name, piece in pieces.items()
    }

    def at_its_border(sample: Sample) -> Sample:
        sample = (
            first_of_each_method(sample) if part.only_first_calls else sample[: part.most_calls]
        )
        borders = _borders(whole, pieces, sample, bool(model.facts.state))
        return [Call(names[name], lay_out(arguments[name], values)) for name, values in borders]

    samples = [*filter(None, map(at_its_border, model.samples(part.samples, size=part.fixed_size)))]
    for name in pieces:
        if not any(call.method == names[name] for sample in samples for call in sample):
            samples.append(at_its_border([Call(name, model.example(name, size=part.fixed_size))]))
    most = _MOST_CALIBRATION_SAMPLES * part.is_calibrated
    calibration = map(at_its_border, itertools.islice(model.calibration(part.fixed_size), most))
    schedule = write_samples(folder / INPUTS, samples)
    calibrating = write_samples(folder / CALIBRATION, filter(None, calibration))
    methods, table = {}, list[HandleRow]()
    for name, piece in pieces.items():
        first = next(it.inputs for sample in samples for it in sample if it.method == names[name])
        shapes = tuple(
            None if part.fixed_size else _dynamic_axes(whole[name], it) for it in piece.inputs
        )
        example = lay_out(arguments[name], first)
        traced = torch.export.export(
            piece.module, example, dynamic_shapes=shapes if any(shapes) else None
        )
        program, rows = functionalize(traced), _table_of(operators, traced)
        resolve(program, rows, [None] * len(program.outputs))
        methods[names[name]] = program
        table += (replace(row, method=names[name]) for row in rows)
    _write_outputs({names[name]: piece.module for name, piece in pieces.items()}, samples, folder)
    counts = {
        "samples": len(schedule),
        "calibration_samples": len(calibrating),
        "resized_samples": 0,
        "added_samples": 0,
    }
    interfaces = {
        names[name]: Interface(arguments=arguments[name], outputs=len(methods[names[name]].outputs))
        for name in pieces
    }
    own = {
        "arguments": next(iter(arguments.values())),
        "output_names": tuple(map(str, range(sum(it.outputs for it in interfaces.values())))),
        "inputs": model.facts.inputs.model_copy(update=counts),
        "is_symbolic": any(it.exported.range_constraints for it in methods.values()),
        "methods": interfaces,
        "state": tuple(f"state{index}" for index in range(len(state))),
        "schedule": schedule,
        "calibration_schedule": calibrating,
    }
    unset = "sizing", "diverging_module", "prompts", "drives", "constant_outputs", "why_unjudged"
    return methods, table, own | dict.fromkeys(unset)


def _cut_each(
    whole: Methods, operators: Sequence[HandleRow], handles: Collection[int]
) -> tuple[dict[str, Piece], State]:
    chosen = [row for row in operators if row.writes and row.debug_handle in handles]
    writes = {name: [str(row.writes) for row in chosen if row.method == name] for name in whole}
    state = {
        buffer: program.constants[program.buffers[buffer]].clone()
        for name, program in whole.items()
        for buffer in written_in(program, handles, writes[name])
    }
    pieces = ((name, cut(program, handles, writes[name], state)) for name, program in whole.items())
    return {name: piece for name, piece in pieces if piece}, state


def _arguments(piece: Piece, whole: Interface, keeps_layouts: bool) -> tuple[Argument, ...]:
    def describe(index: int, value: torch.Tensor) -> Argument:
        layout = layout_of(value) if keeps_layouts else {}
        # In a program, only an input hands on odd strides. A transpose there makes a copy.
        if layout.get("dim_order") not in (it.dim_order for it in whole.arguments):
            layout["dim_order"] = None
        return Argument(name=f"x{index}", dtype=dtype_name(value.dtype), **layout)

    return tuple(describe(index, node.meta["val"]) for index, node in enumerate(piece.inputs))


def _borders(
    whole: Methods, pieces: Mapping[str, Piece], sample: Sample, has_state: bool
) -> Iterator[tuple[str, list[Any]]]:
    """A piece's inputs at each call of its method. Out of a loop, each step is a call."""
    seed_everything()
    state: State = {}
    for turn, call in enumerate(sample, 1):
        program = whole[call.method]
        evaluation = Evaluation(program, call.inputs, state=state)
        if piece := pieces.get(call.method):
            steps = [
                evaluation.value(node)[None].flatten(0, sum(map(is_loop, program.around(node))))
                for node in piece.inputs
            ]
            for step in range(min(max(map(len, steps), default=1), _MOST_STEPS)):
                yield call.method, [values[step % len(values)] for values in steps]
        if has_state and turn < len(sample):
            state = {**state, **evaluation.next_state()}


def _write_outputs(
    modules: Mapping[str, GraphModule], samples: Sequence[Sample], folder: Path
) -> None:
    with TensorWriter(folder / EAGER_OUTPUTS) as writer:
        for number, sample in enumerate(samples):
            for turn, outputs in enumerate(run_graphs(modules, sample)):
                write_sequence(writer, "output", number, outputs, turn, sample[turn].method)
    shutil.copy(folder / EAGER_OUTPUTS, folder / REFERENCE)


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
